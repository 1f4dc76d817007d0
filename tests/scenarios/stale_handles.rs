//! What mps-shim-probe makes in a context cannot be used past that context's end.

use mps_shim_tests::{Gpu, Spawn};

#[test]
fn nothing_from_before_a_reset_reaches_the_driver() {
    let gpu = Gpu::start();
    let done = gpu.tenant("stale-handles").finish();
    assert_eq!(done.status, 0, "{done:?}");
    for name in ["old stream", "old kernel", "old memory"] {
        assert!(done.stdout.contains(&format!("{name}: cuCtxGetId gave")), "{done:?}");
    }
    assert!(done.stdout.contains("past the end: an access to device memory"), "{done:?}");
    assert!(done.stdout.contains("all new: launched"), "{done:?}");
}
