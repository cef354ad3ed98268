//! Where the outputs of one axis lie in the input, and the weights of the elements around them.

use std::ops::Range;

use plugbay_api::{Error, Result};

use crate::kernels::Node;

#[derive(Clone, Copy)]
pub enum Transform {
    Asymmetric,
    HalfPixel,
    PytorchHalfPixel,
    AlignCorners,
}

impl Transform {
    pub fn of(node: &Node) -> Result<Self> {
        match node.attribute("coordinate_transformation_mode").string()? {
            b"asymmetric" => Ok(Self::Asymmetric),
            b"half_pixel" => Ok(Self::HalfPixel),
            b"pytorch_half_pixel" => Ok(Self::PytorchHalfPixel),
            b"align_corners" => Ok(Self::AlignCorners),
            other => Err(Error::invalid(format!("there is no transform {}", other.escape_ascii()))),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Axis {
    pub from: usize,
    pub to: usize,
    /// As a quotient, which keeps a ratio of sizes exact.
    pub scale: [f64; 2],
    pub transform: Transform,
}

impl Axis {
    pub fn idle(size: usize) -> Self {
        Self { from: size, to: size, scale: [1.0; 2], transform: Transform::Asymmetric }
    }

    pub fn is_idle(&self) -> bool {
        self.scale[0] == self.scale[1]
    }

    /// Where an output lies. `round` is applied before half a pixel is taken off.
    pub fn position(&self, output: usize, round: impl Fn(f64) -> f64) -> f64 {
        let (at, [p, q]) = (output as f64, self.scale);
        match self.transform {
            _ if self.is_idle() => at,
            Transform::Asymmetric => at * q / p,
            Transform::PytorchHalfPixel | Transform::AlignCorners if self.to == 1 => 0.0,
            Transform::AlignCorners => at * (self.from - 1) as f64 / (self.to - 1) as f64,
            _ => round((at + 0.5) * q / p) - 0.5,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Filter {
    /// The coefficient of Keys' kernel. Without one it is the triangle.
    cubic: Option<f64>,
    antialias: bool,
    exclude_outside: bool,
}

impl Filter {
    pub fn of(node: &Node) -> Result<Self> {
        let is_cubic = node.attribute("mode").string()? == b"cubic";
        Ok(Self {
            cubic: is_cubic.then_some(node.attribute("cubic_coeff_a").float()?),
            antialias: node.attribute("antialias").int()? != 0,
            exclude_outside: node.attribute("exclude_outside").int()? != 0,
        })
    }

    fn weight(&self, distance: f64) -> f64 {
        match (self.cubic, distance) {
            (None, d) => (1.0 - d).max(0.0),
            (Some(a), d) if d <= 1.0 => ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0,
            (Some(a), d) if d < 2.0 => a * (((d - 5.0) * d + 8.0) * d - 4.0),
            _ => 0.0,
        }
    }

    /// What distances are multiplied by.
    fn sharpness(&self, axis: &Axis) -> f64 {
        if self.antialias { (axis.scale[0] / axis.scale[1]).min(1.0) } else { 1.0 }
    }

    /// The most elements that an output reads.
    pub fn taps(&self, axis: &Axis) -> usize {
        let radius = if self.cubic.is_some() { 2.0 } else { 1.0 };
        match axis.is_idle() {
            true => 1,
            false => ((radius / self.sharpness(axis)).ceil() as usize).saturating_mul(2),
        }
    }

    pub fn windows(&self, axis: &Axis, outputs: Range<usize>) -> Windows {
        let mut windows = Windows { starts: Vec::new(), ends: vec![0], weights: Vec::new() };
        let (taps, sharpness) = (self.taps(axis) as i64, self.sharpness(axis));
        let inside = |position: i64| position.clamp(0, axis.from as i64 - 1);
        let mut sums = Vec::new();
        for output in outputs {
            let centre = axis.position(output, |exact| exact);
            let first = centre.floor() as i64 - (taps - 1) / 2;
            sums.clear();
            sums.resize((inside(first + taps - 1) - inside(first)) as usize + 1, 0.0);
            for at in (first..first + taps).filter(|&at| !self.exclude_outside || at == inside(at))
            {
                sums[(inside(at) - inside(first)) as usize] +=
                    self.weight((at as f64 - centre).abs() * sharpness);
            }
            // An element with no weight is not read, so that a NaN there does not spread.
            let start = sums.iter().position(|&sum| sum != 0.0).unwrap_or(0);
            let end = sums.iter().rposition(|&sum| sum != 0.0).unwrap_or(0);
            let total: f64 = sums.iter().sum();
            windows.starts.push(inside(first) as usize + start);
            windows.weights.extend(sums[start..=end].iter().map(|sum| (sum / total) as f32));
            windows.ends.push(windows.weights.len());
        }
        windows
    }
}

/// For each of some outputs, the run of elements that it reads, which is never empty.
pub struct Windows {
    starts: Vec<usize>,
    /// Where each output's weights end, after a 0.
    ends: Vec<usize>,
    weights: Vec<f32>,
}

impl Windows {
    /// The most bytes for each output, besides its weights, in lists that double.
    pub const BYTES: usize = 4 * size_of::<usize>();

    /// The first element of an output's run, and the weights.
    #[inline(always)]
    pub fn get(&self, index: usize) -> (usize, &[f32]) {
        (self.starts[index], &self.weights[self.ends[index]..self.ends[index + 1]])
    }

    #[inline(always)]
    pub fn iter(&self) -> impl Iterator<Item = (usize, &[f32])> {
        (0..self.starts.len()).map(|index| self.get(index))
    }
}
