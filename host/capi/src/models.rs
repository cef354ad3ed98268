//! Loading, planning and running models.

use std::ffi::c_void;

use plugbay::fs::Files;
use plugbay::{Cancellation, Error, Model, Plan, PlanOptions, Precision, Result, Route};

use crate::boundary::{self, Out, Status, Text, Texts, given, release};
use crate::devices::Device;
use crate::lists::List;
use crate::tensors::{Tensors, owned};

const PLUGBAY_PLAN_STRICT: u32 = 1;
const PLUGBAY_PLAN_FLOAT16: u32 = 2;
const PLUGBAY_PLAN_BFLOAT16: u32 = 4;

#[unsafe(no_mangle)]
extern "C" fn plugbay_model_load(files: Option<&Files>, uri: Text, model: Out<Model>) -> Status {
    model.make(|| Model::load_with(given(files, "files")?, uri.uri("uri")?, |_, _| {}))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn plugbay_model_from_bytes(
    data: *const c_void,
    size: usize,
    model: Out<Model>,
) -> Status {
    // SAFETY: the caller gives that many bytes.
    model.make(|| Model::from_bytes(owned(unsafe { boundary::bytes(data, size)? })?))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_model_metadata(model: Option<&Model>, properties: Out<List>) -> Status {
    properties.make(|| Ok(List::of_properties(given(model, "model")?.metadata())))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_model_inputs(model: Option<&Model>, values: Out<List>) -> Status {
    values.make(|| Ok(List::of_values(given(model, "model")?.inputs())))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_model_optional_inputs(model: Option<&Model>, values: Out<List>) -> Status {
    values.make(|| Ok(List::of_values(given(model, "model")?.optional_inputs())))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_model_outputs(model: Option<&Model>, values: Out<List>) -> Status {
    values.make(|| Ok(List::of_values(given(model, "model")?.outputs())))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_model_free(model: Option<Box<Model>>) {
    release(model);
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_plan_new(
    model: Option<&Model>,
    device: Option<&Device>,
    flags: u32,
    optional_inputs: Texts,
    plan: Out<Plan>,
) -> Status {
    plan.make(|| {
        let mut options = PlanOptions::default();
        let known = [PLUGBAY_PLAN_STRICT, PLUGBAY_PLAN_FLOAT16, PLUGBAY_PLAN_BFLOAT16];
        let [strict, halves @ ..] = boundary::flags(flags, known)?;
        options.strict = strict;
        options.precision = match halves {
            [false, false] => Precision::Float32,
            [true, false] => Precision::Float16,
            [false, true] => Precision::BFloat16,
            [true, true] => {
                return Err(Error::invalid(
                    "a plan has one precision; give PLUGBAY_PLAN_FLOAT16 or PLUGBAY_PLAN_BFLOAT16, not both",
                ));
            }
        };
        let names = optional_inputs.iter().map(|name| Ok(name.utf8("optional_inputs")?.into()));
        options.optional_inputs = names.collect::<Result<_>>()?;
        given(model, "model")?.plan(given(device, "device")?, &options)
    })
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_plan_run(
    plan: Option<&Plan>,
    inputs: Option<&Tensors>,
    cancellation: Option<&Cancellation>,
    outputs: Out<Tensors>,
) -> Status {
    outputs.make(|| {
        let (plan, inputs) = (given(plan, "plan")?, given(inputs, "inputs")?);
        let inputs: Vec<_> = inputs.iter().map(|(name, tensor)| (name, tensor.clone())).collect();
        let run = || plan.run(&inputs);
        Ok(cancellation.map_or_else(run, |flag| flag.scope(run))?.into_iter().collect())
    })
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_plan_fallbacks(plan: Option<&Plan>) -> usize {
    plan.into_iter().flat_map(Plan::nodes).filter(|node| node.route == Route::Fallback).count()
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_plan_free(plan: Option<Box<Plan>>) {
    release(plan);
}
