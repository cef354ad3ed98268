//! Pointwise, depthwise and first-layer `QLinearConv`, on planes as they lie.
//!
//! These have so few products for each output that turning the image would take about as long as
//! they do. Here a vector holds neighbouring pixels, and sums become bytes in registers.

mod avx2;
mod lines;
mod vnni;

pub use self::avx2::Repeats;
use super::Requantizer;
use super::depthwise::Layout;
use super::panels::Panels;
use super::runs::Steps;
use crate::disjoint::Disjoint;
use crate::machine::Machine;
use crate::simd::{Level, Simd};
use crate::window::{Axis, product};

/// Holding one is the proof that the CPU has AVX2. No filter has a zero point, and every factor is
/// below 1, so a scaled sum still fits 32 bits.
#[derive(Clone, Copy)]
pub struct Planar<'a> {
    /// Whether it has AVX-512 and VNNI too.
    has_vnni: bool,
    x: &'a [u8],
    steps: Steps,
    bias: Option<&'a [i32]>,
    y: &'a Disjoint<'a, u8>,
    requantizer: &'a Requantizer,
}

impl<'a> Planar<'a> {
    pub fn new(
        simd: Simd,
        (x, steps): (&'a [u8], Steps),
        (w_zeros, bias): (&[i32], Option<&'a [i32]>),
        (y, requantizer): (&'a Disjoint<'a, u8>, &'a Requantizer),
    ) -> Option<Self> {
        let has_vnni = simd.level() == Level::Avx512 && is_x86_feature_detected!("avx512vnni");
        let suits = simd.has_avx2()
            && w_zeros.iter().fold(0, |any, zero| any | zero) == 0
            && requantizer.factors.iter().fold(true, |all, factor| all & (factor.abs() < 1.0));
        suits.then_some(Self { has_vnni, x, steps, bias, y, requantizer })
    }

    /// Convolves each of these channels with a filter of its own, whose weights are XORed with a byte
    /// to be `i8`.
    pub fn depthwise(&self, machine: &Machine, layout: Layout, channels: usize, w: (&[u8], u8)) {
        if self.has_vnni {
            self.depthwise_with_vnni(machine, layout, channels, w);
        } else {
            avx2::depthwise(self, machine, layout, channels, w);
        }
    }

    /// Convolves images of this many channels with one group of filters. Says whether that suited them.
    pub fn product(
        &self,
        machine: &Machine,
        (axes, channels): (&[Axis], usize),
        (panels, units): (&Panels, &[i32]),
        repeats: Option<&Repeats>,
    ) -> bool {
        match repeats {
            Some(repeats) => avx2::product(
                self,
                machine,
                (axes, channels),
                avx2::Filters { panels, units, repeats },
            ),
            None if self.has_vnni && axes.iter().all(Axis::is_pointwise) => {
                self.pointwise_with_vnni(machine, product(axes, |it| it.output), (panels, units))
            }
            None => false,
        }
    }

    #[inline(always)]
    fn bias(&self, filter: usize) -> i32 {
        self.bias.map_or(0, |bias| bias[filter])
    }
}
