//! Chooses the SIMD level, and compiles a loop once for each level.
//!
//! Loops are plain Rust that the compiler vectorises, so every level runs the same source. The few
//! that need explicit registers use [`crate::vector`].

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// What the build target guarantees: SSE2 on x86-64, NEON on aarch64.
    Portable,
    /// AVX2, FMA and F16C.
    Avx2,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
    /// Plain arrays with AVX-512's widths, so that any CPU can test the code that depends on them.
    #[cfg(test)]
    Emulated,
}

impl Level {
    const ALL: [Self; 3] = [Self::Portable, Self::Avx2, Self::Avx512];

    fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            #[cfg(test)]
            Self::Emulated => "emulated",
        }
    }

    #[cfg(target_arch = "x86_64")]
    fn is_available(self) -> bool {
        use std::arch::is_x86_feature_detected as has;
        match self {
            Self::Portable => true,
            #[cfg(test)]
            Self::Emulated => true,
            Self::Avx2 => has!("avx2") && has!("fma") && has!("f16c"),
            Self::Avx512 => {
                Self::Avx2.is_available()
                    && has!("avx512f")
                    && has!("avx512bw")
                    && has!("avx512dq")
                    && has!("avx512vl")
            }
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn is_available(self) -> bool {
        self == Self::Portable
    }
}

/// A level that this CPU has. Holding one is the proof that its instructions may run.
#[derive(Clone, Copy, Debug)]
pub struct Simd(Level);

impl Simd {
    #[cfg(test)]
    pub const EMULATED: Self = Self(Level::Emulated);

    /// Every level that this CPU has, from the lowest.
    pub fn available() -> impl Iterator<Item = Self> {
        Level::ALL.into_iter().filter(|level| level.is_available()).map(Self)
    }

    pub fn best() -> Self {
        Self::available().last().unwrap_or(Self(Level::Portable))
    }

    pub fn level(self) -> Level {
        self.0
    }

    #[cfg(target_arch = "x86_64")]
    pub fn has_avx2(self) -> bool {
        matches!(self.0, Level::Avx2 | Level::Avx512)
    }

    /// This level, or AVX2 in place of AVX-512.
    pub fn at_most_avx2(self) -> Self {
        if self.0 == Level::Avx512 { Self(Level::Avx2) } else { self }
    }

    /// Runs `body` compiled for this level. Only inlined code gains, so mark the closure and all
    /// that its loops call `#[inline(always)]`.
    #[inline(always)]
    pub fn run<R>(self, body: impl FnOnce(Fma) -> R) -> R {
        match self.level() {
            // SAFETY: a `Simd` holds only a level whose features were detected.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => unsafe { with_avx512(body) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { with_avx2(body) },
            _ => with_baseline(body),
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")]
pub fn with_avx512<R>(body: impl FnOnce(Fma) -> R) -> R {
    body(Fma(true))
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma,f16c")]
pub fn with_avx2<R>(body: impl FnOnce(Fma) -> R) -> R {
    body(Fma(true))
}

/// Kept out of line like the others, so that a caller is only a jump.
#[inline(never)]
pub fn with_baseline<R>(body: impl FnOnce(Fma) -> R) -> R {
    body(Fma::BASELINE)
}

/// Whether the level has a fused multiply-add. Without one, `f32::mul_add` is a slow library call.
/// The value is a constant once the loop has been inlined.
#[derive(Clone, Copy)]
pub struct Fma(bool);

impl Fma {
    pub const BASELINE: Self = Self(cfg!(any(target_arch = "aarch64", target_feature = "fma")));

    /// `a * b + c`.
    #[inline(always)]
    pub fn mul_add(self, a: f32, b: f32, c: f32) -> f32 {
        if self.0 { a.mul_add(b, c) } else { a * b + c }
    }

    /// `a * b + c`.
    #[inline(always)]
    pub fn mul_add_double(self, a: f64, b: f64, c: f64) -> f64 {
        if self.0 { a.mul_add(b, c) } else { a * b + c }
    }
}

impl FromStr for Simd {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match Level::ALL.into_iter().find(|level| level.name() == name) {
            Some(level) if level.is_available() => Ok(Self(level)),
            Some(_) => Err(format!("this CPU lacks {name}; its best level is {}", Self::best())),
            None => Err(format!("{name:?} is not a SIMD level; use avx512, avx2 or portable")),
        }
    }
}

impl fmt::Display for Simd {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.0.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_levels_that_the_cpu_has_can_be_chosen() {
        for level in Level::ALL {
            match level.name().parse::<Simd>() {
                Ok(simd) => assert!(level.is_available() && simd.level() == level),
                Err(message) => assert!(!level.is_available() && message.contains("lacks")),
            }
        }
    }

    #[test]
    fn an_unknown_level_lists_the_known_ones() {
        assert!("sse9".parse::<Simd>().unwrap_err().contains("avx512, avx2 or portable"));
    }
}
