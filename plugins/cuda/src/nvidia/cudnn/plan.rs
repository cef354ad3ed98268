//! A convolution as a graph of cuDNN's, and the first of its engines that is as exact as the form.

use std::ffi::c_int;
use std::sync::Weak;

use plugbay_api::{DType, Result};

use super::Problem;
use super::backend::{Attribute::*, Descriptors, Enum, Kind, Raw, Value::*};

/// The ids of the tensors that have memory.
pub const X: i64 = 1;
pub const W: i64 = 2;
pub const Y: i64 = 3;
pub const BIAS: i64 = 4;
pub const RESIDUAL: i64 = 5;

const FLOAT: c_int = 0;
const CROSS_CORRELATION: c_int = 1;
const PROPAGATE_NAN: c_int = 1;
const ADD: c_int = 0;
const RELU: c_int = 100;
const HEURISTICS_A: c_int = 3;
/// Numerical notes. An engine with one of the latter converts its inputs down, adds up in 16 bits,
/// uses a Fourier transform, gives varying results, or uses Winograd's method.
const TENSOR_CORE: c_int = 0;
const INEXACT: std::ops::RangeInclusive<c_int> = 1..=8;
const COMPILES: c_int = 0;

const CANDIDATES: usize = 24;
const MOST_WORKSPACE: i64 = 256 << 20;

pub struct Plan {
    pub raw: Raw,
    pub workspace: i64,
    /// The lives of those that have captured it.
    pub graphs: Vec<Weak<()>>,
    _descriptors: Descriptors,
}

/// # Safety
/// `handle` outlives the plan, and its context is current.
pub unsafe fn choose(mut all: Descriptors, handle: Raw, problem: &Problem) -> Result<Option<Plan>> {
    // SAFETY: the caller's promise, and `all` keeps whatever else a descriptor refers to.
    unsafe {
        let operations = operations(&mut all, problem)?;
        let graph = [(GraphHandle, Handle(handle)), (GraphOperations, Descriptors(&operations))];
        let graph = all.add(Kind::Graph, &graph)?;
        let mode = (HeuristicsMode, Of(Enum::HeuristicsMode, HEURISTICS_A));
        let heuristics =
            all.add(Kind::Heuristics, &[mode, (HeuristicsGraph, Descriptors(&[graph]))])?;
        for config in all.parts(heuristics, HeuristicsResults, Kind::EngineConfig, CANDIDATES)? {
            let engine = all.parts(config, ConfigEngine, Kind::Engine, 1)?;
            if !engine.first().map_or(Ok(false), |&engine| suits(&all, engine, problem))? {
                continue;
            }
            let values = [(PlanHandle, Handle(handle)), (PlanConfig, Descriptors(&[config]))];
            // The heuristics do not promise that an engine takes the graph.
            let Ok(raw) = all.add(Kind::Plan, &values) else { continue };
            let workspace = all.int(raw, PlanWorkspace)?;
            if workspace <= MOST_WORKSPACE {
                return Ok(Some(Plan { raw, workspace, graphs: Vec::new(), _descriptors: all }));
            }
        }
    }
    Ok(None)
}

fn suits(all: &Descriptors, engine: Raw, problem: &Problem) -> Result<bool> {
    // For float32, tensor cores mean TF32.
    let rounds = |note: &c_int| {
        INEXACT.contains(note)
            || (*note == TENSOR_CORE && problem.dtype == DType::F32 && !problem.allows_tf32)
    };
    // Engine 0 runs a graph's operations one by one, which is slower than the plugin's own kernels.
    let is_unfused = problem.has_bias && all.int(engine, EngineIndex)? == 0;
    Ok(!is_unfused
        && !all.notes(engine, NumericalNotes, Enum::NumericalNote)?.iter().any(rounds)
        && !all.notes(engine, BehaviorNotes, Enum::BehaviorNote)?.contains(&COMPILES))
}

/// The convolution, the residual, the bias and ReLU: the order that precompiled engines take.
fn operations(all: &mut Descriptors, problem: &Problem) -> Result<Vec<Raw>> {
    let Problem { rank, has_bias, has_residual, has_relu, .. } = *problem;
    let spatial = |values: &[i64; 3]| values[5 - rank..].to_vec();
    let shape =
        |[first, second, rest @ ..]: [i64; 5]| [vec![first, second], spatial(&rest)].concat();
    let (y, dtype) = (
        shape(problem.y),
        match problem.dtype {
            DType::F16 => 2,
            DType::BF16 => 9,
            _ => FLOAT,
        },
    );
    let tensor = |all: &mut Descriptors, id: i64, shape: &[i64]| {
        let mut strides: Vec<i64> =
            (0..rank).map(|axis| shape[axis + 1..].iter().product()).collect();
        if problem.is_channels_last {
            strides[2..].iter_mut().for_each(|stride| *stride *= shape[1]);
            strides[1] = 1;
        }
        let values = [
            (Alignment, Int(16)),
            (DataType, Of(Enum::DataType, if id > RESIDUAL { FLOAT } else { dtype })),
            (Dimensions, Ints(shape)),
            (Strides, Ints(&strides)),
            (Id, Int(id)),
            (IsVirtual, Bool(id > RESIDUAL)),
        ];
        // SAFETY: it refers to nothing.
        unsafe { all.add(Kind::Tensor, &values) }
    };
    let mut steps = Vec::new();
    if has_residual {
        steps.push((ADD, Some(tensor(all, RESIDUAL, &y)?)));
    }
    if has_bias {
        steps.push((ADD, Some(tensor(all, BIAS, &shape([1, y[1], 1, 1, 1]))?)));
    }
    steps.extend(has_relu.then_some((RELU, None)));
    // The result of each operation but the last is virtual, and in float32.
    let result = |index: usize| if index == steps.len() { Y } else { RESIDUAL + 1 + index as i64 };

    let (x, w) = (tensor(all, X, &shape(problem.x))?, tensor(all, W, &shape(problem.w))?);
    let mut last = tensor(all, result(0), &y)?;
    // SAFETY: `all` keeps the descriptors that these refer to.
    unsafe {
        let how = all.add(
            Kind::Convolution,
            &[
                (ComputeType, Of(Enum::DataType, FLOAT)),
                (ConvolutionMode, Of(Enum::ConvolutionMode, CROSS_CORRELATION)),
                (SpatialRank, Int(rank as i64 - 2)),
                (Dilations, Ints(&spatial(&problem.dilation))),
                (FilterStrides, Ints(&spatial(&problem.stride))),
                (PrePaddings, Ints(&spatial(&problem.before))),
                (PostPaddings, Ints(&spatial(&problem.after))),
            ],
        )?;
        let mut operations = vec![all.add(
            Kind::ConvolutionOperation,
            &[
                (Alpha, Float(1.0)),
                (Beta, Float(0.0)),
                (Convolution, Descriptors(&[how])),
                (ConvolutionW, Descriptors(&[w])),
                (ConvolutionX, Descriptors(&[x])),
                (ConvolutionY, Descriptors(&[last])),
            ],
        )?];
        for (index, &(mode, addend)) in steps.iter().enumerate() {
            let how = all.add(
                Kind::Pointwise,
                &[
                    (PointwiseMode, Of(Enum::PointwiseMode, mode)),
                    (PointwisePrecision, Of(Enum::DataType, FLOAT)),
                    (PointwiseNans, Of(Enum::NanPropagation, PROPAGATE_NAN)),
                ],
            )?;
            let next = tensor(all, result(index + 1), &y)?;
            let values = [
                (Pointwise, Descriptors(&[how])),
                (PointwiseX, Descriptors(&[last])),
                (PointwiseY, Descriptors(&[next])),
                (PointwiseB, Descriptors(addend.as_slice())),
            ];
            let values = &values[..3 + addend.as_slice().len()];
            operations.push(all.add(Kind::PointwiseOperation, values)?);
            last = next;
        }
        Ok(operations)
    }
}
