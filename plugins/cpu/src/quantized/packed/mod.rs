//! `plugbay.PackedMatMul` on `f32`. The weights keep their 4 or 8 bits, rearranged into panels: once
//! if they are constant, and otherwise in each call.

mod exact;
mod integer;
mod layout;
#[cfg(test)]
mod tests;
mod words;

use plugbay_api::{DType, Error, Result};

use self::layout::{Given, Layout, Weights};
use crate::kernels::{Call, Kernels, Node, Setup, Spec, output, sizes};
use crate::machine::Machine;
use crate::matmul::{Format, Matrix};
use crate::simd::Simd;
use crate::weights;

/// The inputs that describe the weights: the codes, the scales and the zero points.
const WEIGHTS: [usize; 3] = [1, 2, 3];

pub fn register(kernels: &mut Kernels) -> Result<()> {
    let simd = kernels.simd;
    kernels.registrar.prepared_kernel(
        &kernels.kind,
        Spec::new("PackedMatMul", &[DType::F32]).domain("plugbay"),
        move |setup| Prepared::new(simd, setup),
        compute,
    )
}

struct Prepared {
    simd: Simd,
    may_quantize: bool,
    /// Of the retained memory, if the weights were consumed.
    layout: Option<Layout>,
}

impl Prepared {
    fn new(simd: Simd, setup: &Setup) -> Result<Self> {
        let may_quantize = setup.attribute("may_quantize").int()? != 0;
        let given = || WEIGHTS.into_iter().filter_map(|at| Some((at, setup.optional_input(at)?)));
        if !given().all(|(_, input)| input.has_data() && input.count() > 0) {
            return Ok(Self { simd, may_quantize, layout: None });
        }
        let source = given_weights(setup)?;
        let layout = Layout::new(simd, &source, Format::narrowest(simd, source.scales));
        let machine = &Machine { simd, pool: setup.host() };
        layout.pack(machine, &source, weights::retain(setup, layout.words())?);
        given().for_each(|(at, _)| setup.consume(at as u32));
        Ok(Self { simd, may_quantize, layout: Some(layout) })
    }
}

fn given_weights<'a>(node: &Node<'a>) -> Result<Given<'a>> {
    let (codes, scales) = (node.input(1)?, node.input(2)?);
    let &[columns, blocks, _] = codes.shape() else {
        return Err(Error::invalid("B must have rank 3"));
    };
    Ok(Given {
        codes: codes.values()?,
        scales: scales.values()?,
        zeros: node.optional_input(3).map(|zeros| zeros.values()).transpose()?,
        bits: node.attribute("bits").int()? as usize,
        block: node.attribute("block_size").int()? as usize,
        blocks: blocks as usize,
        columns: columns as usize,
    })
}

fn compute(prepared: &Prepared, call: &Call) -> Result<()> {
    let (simd, [m, k], y) = (prepared.simd, sizes(call, 0)?, output::<f32>(call)?);
    let bias = call.optional_input(4).map(|bias| bias.values::<f32>()).transpose()?;
    if k == 0 {
        match bias {
            Some(bias) => y.chunks_mut(bias.len()).for_each(|y| y.copy_from_slice(bias)),
            None => y.fill(0.0),
        }
        return Ok(());
    }
    let machine = &Machine { simd, pool: call.host() };
    let weights = match prepared.layout {
        Some(layout) => Weights::new(layout, weights::retained(call)?),
        None => {
            let source = given_weights(call)?;
            let layout = Layout::new(simd, &source, Format::F32);
            let memory = call.scratch(DType::F32, layout.words())?.values()?;
            layout.pack(machine, &source, memory);
            Weights::new(layout, memory)
        }
    };
    let a = Matrix::dense(call.input(0)?.values()?, m, k);
    multiply(machine, Product { a, weights, bias }, prepared.may_quantize, y)
}

/// Operands that are not empty. A is dense.
#[derive(Clone, Copy)]
struct Product<'a> {
    a: Matrix<'a, f32>,
    weights: Weights<'a>,
    bias: Option<&'a [f32]>,
}

impl Product<'_> {
    /// Writes a panel's sums and their bias to the start of `y`, as far as that goes.
    #[inline(always)]
    fn finish(&self, panel: usize, sums: &[f32], y: &mut [f32]) {
        let width = self.weights.layout.width;
        let pairs = y.iter_mut().zip(&sums[..width]);
        match self.bias {
            Some(bias) => pairs.zip(&bias[panel * width..]).for_each(|((y, s), b)| *y = s + b),
            None => pairs.for_each(|(y, sum)| *y = *sum),
        }
    }
}

fn multiply(machine: &Machine, product: Product, may_quantize: bool, y: &mut [f32]) -> Result<()> {
    match integer::tiles(machine.simd, product.weights.layout.bits, true).filter(|_| may_quantize) {
        Some(tiles) => integer::multiply(machine, tiles, product, y),
        None => {
            exact::multiply(machine, product, y);
            Ok(())
        }
    }
}
