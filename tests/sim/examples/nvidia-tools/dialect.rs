//! How drivers differ. Only 580 was measured; the rest is from their strings and NVIDIA's manual.

pub use mps_shim_sim::machine::driver_major as driver;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wording {
    Until575,
    Of580,
    From590,
    /// A driver yet to come, whose server says nothing that is understood.
    Unknown,
}

pub fn wording() -> Wording {
    match driver() {
        ..580 => Wording::Until575,
        580..590 => Wording::Of580,
        590..900 => Wording::From590,
        900.. => Wording::Unknown,
    }
}

pub fn has_server_status() -> bool {
    driver() >= 550
}

pub fn has_multi_user() -> bool {
    driver() >= 570
}

pub fn has_protocol_3() -> bool {
    driver() >= 615
}
