//! `com.example.Distance`: the distance from each row of one matrix to each row of another.

#![forbid(unsafe_code)]

use plugbay_api::kernel::{Attribute, Call, Foreign, Inference, KernelSpec, Kind, Node, OpSpec};
use plugbay_api::{DType, Element, Error, Plugin, Registrar, Result};

const DOMAIN: &str = "com.example";

plugbay_api::export_plugin!(
    Plugin::new("distance", env!("CARGO_PKG_VERSION"), register)
        .description(env!("CARGO_PKG_DESCRIPTION"))
        .fork_safe()
);

fn register(registrar: &mut Registrar) -> Result<()> {
    let op = OpSpec::new(DOMAIN, "Distance", 2, 1)
        .attribute("metric", Attribute::String(b"euclidean"))
        .attribute("epsilon", Attribute::Float(1e-8))
        .pure()
        .examples(include_str!("examples.json"));
    registrar.op(op, infer)?;

    // Another plugin owns this device. Its `host.v1` interface makes tensors plain slices.
    let cpu = Kind::foreign("cpu", "host.v1");
    let kernel = |dtype| KernelSpec::new("Distance", &[dtype]).domain(DOMAIN);
    registrar.kernel(&cpu, kernel(DType::F32), |call| compute(call, |y| y as f32))?;
    registrar.kernel(&cpu, kernel(DType::F64), |call| compute(call, |y| y))
}

/// `A [n, d]` and `B [m, d]` give `Y [n, m]`. A size that is not known yet is -1.
fn infer(node: &Inference<'_>) -> Result<()> {
    Metric::of(node)?;
    let (a, b) = (node.input(0)?, node.input(1)?);
    if a.dtype() != b.dtype() {
        let (a, b) = (a.dtype(), b.dtype());
        return Err(Error::invalid(format!("A is {a} but B is {b}; cast one of them")));
    }
    match (a.shape(), b.shape()) {
        (&[n, d], &[m, e]) if d == e || d == -1 || e == -1 => {
            node.define_output(0, a.dtype(), &[n, m])
        }
        (a, b) => Err(Error::invalid(format!("expected [n, d] and [m, d], got {a:?} and {b:?}"))),
    }
}

/// About how many multiplications make it worth waking another thread.
const TASK_COST: usize = 1 << 16;

fn compute<T: Element + Into<f64>>(call: &Call<'_, Foreign>, round: fn(f64) -> T) -> Result<()> {
    let metric = Metric::of(call)?;
    let (a, b) = (call.input(0)?, call.input(1)?);
    let (m, d) = (b.shape()[0] as usize, b.shape()[1] as usize);
    let (a, b) = (a.values::<T>()?, b.values::<T>()?);

    let length = TASK_COST.div_ceil(d.max(1));
    call.host().parallel_chunks(call.output(0)?.values()?, length, |chunk, values| {
        for (index, y) in (chunk * length..).zip(values) {
            *y = round(metric.between(&a[index / m * d..][..d], &b[index % m * d..][..d]));
        }
    });
    Ok(())
}

/// What a node's attributes ask for.
enum Metric {
    Euclidean,
    /// `epsilon` is the least that the product of two rows' lengths counts as.
    Cosine {
        epsilon: f64,
    },
}

impl Metric {
    fn of(node: &Node<'_, Foreign>) -> Result<Self> {
        match node.attribute("metric").string()? {
            b"euclidean" => Ok(Self::Euclidean),
            b"cosine" => Ok(Self::Cosine { epsilon: node.attribute("epsilon").float()? }),
            other => Err(Error::invalid(format!(
                "metric is \"{}\"; use \"euclidean\" or \"cosine\"",
                other.escape_ascii()
            ))),
        }
    }

    fn between<T: Copy + Into<f64>>(&self, a: &[T], b: &[T]) -> f64 {
        let sum = |term: fn(f64, f64) -> f64| {
            a.iter().zip(b).fold(0.0, |sum, (&a, &b)| sum + term(a.into(), b.into()))
        };
        match *self {
            Self::Euclidean => sum(|a, b| (a - b) * (a - b)).sqrt(),
            Self::Cosine { epsilon } => {
                let lengths = sum(|a, _| a * a).sqrt() * sum(|_, b| b * b).sqrt();
                1.0 - sum(|a, b| a * b) / lengths.max(epsilon)
            }
        }
    }
}
