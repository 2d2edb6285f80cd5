//! Sizes as people write them. Units are powers of 1024.

use std::fmt;
use std::str::FromStr;

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let in_units = |unit: u64| self.0 as f64 / unit as f64;
        f.pad(&match self.0 {
            GIB.. => format!("{:.1} GB", in_units(GIB)),
            MIB.. => format!("{:.0} MB", in_units(MIB)),
            1024.. => format!("{:.0} KB", in_units(1024)),
            bytes => format!("{bytes} B"),
        })
    }
}

impl FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = || format!("{text:?} is not a size; write it like 12GB or 800MB");
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let unit = match unit.trim().to_ascii_lowercase().as_str() {
            "" | "b" => 1,
            "k" | "kb" | "kib" => 1024,
            "m" | "mb" | "mib" => MIB,
            "g" | "gb" | "gib" => GIB,
            "t" | "tb" | "tib" => 1024 * GIB,
            _ => return Err(invalid()),
        };
        let bytes = number.trim().parse::<f64>().map_err(|_| invalid())? * unit as f64;
        if !(0.0..u64::MAX as f64).contains(&bytes) {
            return Err(invalid());
        }
        Ok(Self(bytes as u64))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn units_are_powers_of_1024() {
        assert_eq!("1.5GB".parse(), Ok(Bytes(3 << 29)));
        assert_eq!("800 mb".parse(), Ok(Bytes(800 << 20)));
        for bad in ["", "GB", "-1GB", "12 parsecs", "NaN", "1e3GB"] {
            assert!(bad.parse::<Bytes>().is_err(), "{bad}");
        }
    }

    proptest! {
        #[test]
        fn what_is_shown_reads_back(bytes in 0..1u64 << 44) {
            let Bytes(read) = Bytes(bytes).to_string().parse().unwrap();
            prop_assert!(read.abs_diff(bytes) <= bytes / 2);
        }
    }
}
