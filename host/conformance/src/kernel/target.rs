//! A registered kernel: what it is for, and where the trials for it come from.

use plugbay::probe::{Form, Kernel};
use plugbay::{DType, KernelInfo, Runtime};
use plugbay_api::raw::{PLUGBAY_KERNEL_STRIDED, PLUGBAY_KERNEL_UNARRANGED};

use super::examples::{self, Example};
use super::forms::Family;
use super::layout::{Order, as_stored};
use super::problem::{Maker, Problem, Set};
use super::reference::{Reference, as_node};
use super::trial::{Plan, Trial};
use crate::Stop;

pub(super) struct Target {
    pub kernel: Kernel,
    pub info: KernelInfo,
    /// With its domain, if that is not ONNX's.
    pub op: String,
    pub form: Form,
    /// The host's problems for the form. A custom op has its examples instead.
    pub family: Option<Family>,
}

/// Gives the ways to lay out a problem, which comes with its number in the set.
pub(super) type Planner<'a> = &'a dyn Fn(usize, &Problem) -> Vec<Plan>;

pub(super) fn qualified(info: &KernelInfo) -> String {
    if info.domain.is_empty() { info.op.clone() } else { format!("{}.{}", info.domain, info.op) }
}

impl Target {
    /// Fails if the host would never use the kernel because of what it names.
    pub fn new(runtime: &Runtime, kernel: &Kernel, info: &KernelInfo) -> Result<Self, Stop> {
        let op = qualified(info);
        let forms = Form::all(runtime, &info.domain, &info.op).ok_or_else(|| {
            Stop::fail(
                "an op of docs/forms.md, or one that a loaded plugin registers (add it with --plugin)",
                format_args!("there is no op {op}, so the kernel is never used"),
            )
        })?;
        let numbers: Vec<_> = forms.iter().map(Form::number).collect();
        let form = forms.into_iter().find(|form| info.form == 0 || form.number() == info.form);
        let form = form.ok_or_else(|| match numbers.is_empty() {
            true => Stop::fail(
                "an op that has a form in docs/forms.md",
                format_args!(
                    "the host runs {op} as a view or as other ops, so the kernel is never used"
                ),
            ),
            false => Stop::fail(
                format_args!("form 0, or one of the forms of {op}: {numbers:?}"),
                format_args!("the kernel is for form {}, so it is never used", info.form),
            ),
        })?;
        let family = Family::find(&op, form.number());
        Ok(Self { kernel: kernel.clone(), info: info.clone(), op, form, family })
    }

    pub fn is_strided(&self) -> bool {
        self.kernel.table().flags & PLUGBAY_KERNEL_STRIDED != 0
    }

    /// The listed dtypes that the host's form takes.
    pub fn dtypes(&self) -> impl Iterator<Item = DType> {
        self.info
            .dtypes
            .iter()
            .copied()
            .filter(|&dtype| self.family.is_some_and(|family| (family.takes)(dtype)))
    }

    /// The custom op's examples whose dtypes the kernel lists.
    pub fn examples(&self) -> Result<Vec<Example>, Stop> {
        let mut examples = examples::read(&self.op, &self.form)?;
        examples.retain(|example| example.dtypes().all(|dtype| self.info.dtypes.contains(&dtype)));
        Ok(examples)
    }

    /// Whether there is any problem in a set, whatever the seed.
    pub fn has(&self, set: Set) -> bool {
        self.family.is_some_and(|family| {
            self.dtypes().any(|dtype| {
                !family.problems(set, &Maker::new(dtype, 0), &self.info.dtypes).is_empty()
            })
        })
    }

    /// The trials of a set. Two seeds give the same ones, in the same order, with other values.
    pub fn trials(
        &self,
        reference: &Reference,
        set: Set,
        seed: u64,
        planner: Planner<'_>,
    ) -> Result<Vec<Trial>, Stop> {
        let mut trials = Vec::new();
        let Some(family) = self.family else {
            let examples = if set == Set::Ordinary { self.examples()? } else { Vec::new() };
            for (number, Example { problem, answers }) in examples.into_iter().enumerate() {
                let op = self.form.with(&problem.attributes)?;
                // Examples are few, so each is laid out as several problems would be.
                for plan in (0..7).flat_map(|turn| planner(number + turn, &problem)) {
                    trials.push(Trial {
                        problem: problem.clone(),
                        op: op.clone(),
                        answers: answers.clone(),
                        plan,
                    });
                }
            }
            return Ok(trials);
        };
        for dtype in self.dtypes() {
            let problems = family.problems(set, &Maker::new(dtype, seed), &self.info.dtypes);
            for (number, original) in problems.iter().enumerate() {
                for plan in planner(number, original) {
                    let mut problem = original.clone();
                    for (index, input) in problem.inputs.iter_mut().enumerate() {
                        let order = plan.order(index);
                        if let Some(array) = input.as_mut().filter(|_| order != Order::Dense) {
                            *array = as_stored(array, order);
                        }
                    }
                    let answers = reference.answers(&self.op, dtype, &problem);
                    let answers = answers.map_err(|error| error.context("the reference"))?;
                    if let Some(spoiler) = &problem.spoiler {
                        problem.inputs[spoiler.input] = Some(spoiler.values.clone());
                    }
                    if self.kernel.table().flags & PLUGBAY_KERNEL_UNARRANGED != 0 {
                        problem = as_node(&self.op, problem);
                    }
                    trials.push(Trial {
                        op: self.form.with(&problem.attributes)?,
                        problem,
                        answers,
                        plan,
                    });
                }
            }
        }
        Ok(trials)
    }
}
