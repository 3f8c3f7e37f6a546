//! Decimal numbers, converted exactly or not at all.

use strum::IntoStaticStr;

/// A price or a quantity, as the venue states it.
#[derive(Clone, Copy, Debug)]
pub enum Number<'a> {
    /// Digits, then perhaps a dot and more digits. A price may start with `-`.
    Text(&'a str),
    /// `mantissa` × 10^`exponent`.
    Scaled { mantissa: i64, exponent: i8 },
}

/// Why a number has no raw value at an exponent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Inexact {
    TooPrecise,
    /// A negative quantity too.
    Malformed,
    Overflow,
}

impl Number<'_> {
    #[inline]
    pub fn price(self, exponent: i8) -> Result<i64, Inexact> {
        let magnitude = i128::from(self.magnitude(exponent)?);
        let signed = if self.is_negative() { -magnitude } else { magnitude };
        signed.try_into().map_err(|_| Inexact::Overflow)
    }

    #[inline]
    pub fn quantity(self, exponent: i8) -> Result<u64, Inexact> {
        if self.is_negative() { Err(Inexact::Malformed) } else { self.magnitude(exponent) }
    }

    fn is_negative(self) -> bool {
        match self {
            Self::Text(text) => text.starts_with('-'),
            Self::Scaled { mantissa, .. } => mantissa < 0,
        }
    }

    fn magnitude(self, wanted: i8) -> Result<u64, Inexact> {
        let (digits, exponent) = match self {
            Self::Text(text) => significand(text.strip_prefix('-').unwrap_or(text))?,
            Self::Scaled { mantissa, exponent } => {
                let (mut digits, mut exponent) = (mantissa.unsigned_abs(), i64::from(exponent));
                while digits != 0 && digits % 10 == 0 {
                    (digits, exponent) = (digits / 10, exponent + 1);
                }
                (Some(digits), exponent)
            }
        };
        if digits == Some(0) {
            return Ok(0);
        }
        // The last digit is not zero, so it cannot be divided away.
        let shift = u32::try_from(exponent - i64::from(wanted)).map_err(|_| Inexact::TooPrecise)?;
        digits.and_then(|it| it.checked_mul(10_u64.checked_pow(shift)?)).ok_or(Inexact::Overflow)
    }
}

/// The digits without their trailing zeros, unless they overflow, and their power of ten.
fn significand(text: &str) -> Result<(Option<u64>, i64), Inexact> {
    let text = text.as_bytes();
    let dot = text.iter().position(|byte| *byte == b'.').unwrap_or(text.len());
    let (whole, fraction) = (&text[..dot], text.get(dot + 1..));
    let is_digits = |part: &[u8]| !part.is_empty() && part.iter().all(u8::is_ascii_digit);
    if !is_digits(whole) || !fraction.is_none_or(is_digits) {
        return Err(Inexact::Malformed);
    }
    let end = text.iter().rposition(|byte| *byte > b'0').map_or(0, |last| last + 1);
    let mut digits = text[..end].iter().filter(|byte| **byte != b'.');
    let value =
        digits.try_fold(0_u64, |sum, it| sum.checked_mul(10)?.checked_add((it - b'0').into()));
    Ok((value, dot as i64 - end as i64 + i64::from(end > dot)))
}

#[cfg(test)]
mod tests {
    use super::Inexact::*;
    use super::*;

    #[test]
    fn text_is_exact_or_refused() {
        for (text, exponent, expected) in [
            ("99.50", -2, Ok(9950)),
            ("-0.5", -3, Ok(-500)),
            ("1200", 2, Ok(12)),
            ("100.000", 0, Ok(100)),
            ("0.000", 100, Ok(0)),
            ("000000000000000000000001.10000000000000000000000", -1, Ok(11)),
            ("-9223372036854775808", 0, Ok(i64::MIN)),
            ("9223372036854775808", 0, Err(Overflow)),
            ("1", -19, Err(Overflow)),
            ("99.505", -2, Err(TooPrecise)),
            ("1210", 2, Err(TooPrecise)),
            ("0.30000000000000000000000004", -8, Err(TooPrecise)),
        ] {
            assert_eq!(Number::Text(text).price(exponent), expected, "{text}");
        }
        for text in ["", "-", "+1", "1.", ".5", "1e3", " 1", "1,5", "1.2.3", "--1", "１"] {
            assert_eq!(Number::Text(text).price(-2), Err(Malformed), "{text}");
        }
        assert_eq!(Number::Text("18446744073709551615").quantity(0), Ok(u64::MAX));
        assert_eq!(Number::Text("18446744073709551616").quantity(0), Err(Overflow));
        assert_eq!(Number::Text("-1").quantity(0), Err(Malformed));
    }

    #[test]
    fn both_forms_of_a_number_agree_with_wide_arithmetic() {
        let mut rng = fastrand::Rng::with_seed(9);
        for _ in 0..20_000 {
            let mantissa = (rng.i64(..) >> rng.u32(14..64)) * 10_i64.pow(rng.u32(..4));
            let (places, wanted) = (rng.u32(1..9), rng.i8(-12..4));
            let scaled = i128::from(mantissa) * 10_i128.pow(12);
            let unit = 10_i128.pow(places + (12 + wanted) as u32);
            let expected = match scaled % unit {
                0 => i64::try_from(scaled / unit).map_err(|_| Overflow),
                _ => Err(TooPrecise),
            };
            let (size, one) = (mantissa.unsigned_abs(), 10_u64.pow(places));
            let (sign, width) = (if mantissa < 0 { "-" } else { "" }, places as usize);
            let text = format!("{sign}{}.{:0width$}", size / one, size % one);
            for form in
                [Number::Text(&text), Number::Scaled { mantissa, exponent: -(places as i8) }]
            {
                assert_eq!(form.price(wanted), expected, "{form:?} at {wanted}");
            }
        }
    }
}
