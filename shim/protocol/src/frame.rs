//! One JSON message in each `SOCK_SEQPACKET` packet.

use serde::Serialize;
use serde::de::DeserializeOwned;

pub const MAX_FRAME: usize = 4096;

#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("the message is longer than {MAX_FRAME} bytes")]
    Oversized,
    #[error("the message is garbled: {0}")]
    Garbled(#[from] serde_json::Error),
}

/// Does not allocate for a message that fits, so it is usable while other threads are parked.
pub fn encode<'a>(
    message: &impl Serialize,
    buffer: &'a mut [u8; MAX_FRAME],
) -> Result<&'a [u8], FrameError> {
    let mut unused = &mut buffer[..];
    serde_json::to_writer(&mut unused, message).map_err(|_| FrameError::Oversized)?;
    let length = MAX_FRAME - unused.len();
    Ok(&buffer[..length])
}

/// Receive into more than [`MAX_FRAME`] bytes, so that a truncated packet shows as oversized.
pub fn decode<T: DeserializeOwned>(packet: &[u8]) -> Result<T, FrameError> {
    if packet.len() > MAX_FRAME {
        return Err(FrameError::Oversized);
    }
    Ok(serde_json::from_slice(packet)?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Report;

    #[test]
    fn the_size_limit_holds_both_ways() {
        let long = Report::Limitation("x".repeat(MAX_FRAME));
        assert!(matches!(encode(&long, &mut [0; MAX_FRAME]), Err(FrameError::Oversized)));
        assert!(matches!(decode::<Report>(&[b' '; MAX_FRAME + 1]), Err(FrameError::Oversized)));
    }

    proptest! {
        #[test]
        fn any_text_survives_the_trip(text in ".{0,200}") {
            let report = Report::Limitation(text);
            let mut buffer = [0; MAX_FRAME];
            prop_assert_eq!(&decode::<Report>(encode(&report, &mut buffer)?)?, &report);
        }

        #[test]
        fn a_cut_message_is_garbled(text in ".{0,50}", cut in any::<prop::sample::Index>()) {
            let mut buffer = [0; MAX_FRAME];
            let packet = encode(&Report::Limitation(text), &mut buffer)?;
            let decoded = decode::<Report>(&packet[..cut.index(packet.len())]);
            prop_assert!(matches!(decoded, Err(FrameError::Garbled(_))));
        }
    }
}
