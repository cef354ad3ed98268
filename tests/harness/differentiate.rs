//! Lets the Python suites reach the Rust API's tapes and traces. Every file is safetensors or ONNX.

use std::path::{Path, PathBuf};
use std::{env, fs};

use plugbay::{
    DType, Device, Function, Model, Result, Runtime, Tape, Tensor, ValueInfo, checkpoint,
};
use plugbay_tests::computations::{self, BLOCK, transformer_block};
use plugbay_tests::gradients::{gradients, largest_error};
use plugbay_tests::isolated;

const USAGE: &str = "usage: differentiate MODE FOLDER...
  finite   gives the largest error of each folder's model.onnx, at its inputs.safetensors
  weights  writes gradients.safetensors: for that model's inputs and weights, given the tensor `seed`
  block    does the same for the eager transformer block
  retrace  saves that model as copy.onnx, and a trace of a call of it as traced.onnx
  export   writes each computation and its gradient as NAME.onnx, with values in NAME.safetensors
Each folder gets a file `outcome`.";

struct Folder {
    runtime: Runtime,
    cpu: Device,
    path: PathBuf,
}

fn main() -> Result<()> {
    let (runtime, mode) = (isolated().build()?, env::args().nth(1).expect(USAGE));
    for path in env::args().skip(2) {
        let folder =
            Folder { cpu: runtime.device("cpu")?, runtime: runtime.clone(), path: path.into() };
        let outcome = match &*mode {
            "finite" => folder.finite().map(|error| format!("{error:e}")),
            "weights" => folder.weights().map(|()| "done".into()),
            "block" => folder.block().map(|()| "done".into()),
            "retrace" => folder.retrace().map(|()| "done".into()),
            "export" => folder.export().map(|()| "done".into()),
            _ => panic!("{USAGE}"),
        };
        fs::write(
            folder.path.join("outcome"),
            outcome.unwrap_or_else(|error| format!("refused: {error}")),
        )?;
    }
    Ok(())
}

fn all(tensors: &[Tensor]) -> Vec<&Tensor> {
    tensors.iter().collect()
}

impl Folder {
    fn file(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path.join(name)
    }

    fn inputs<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Result<Vec<Tensor>> {
        let saved =
            checkpoint::load(self.runtime.files(), self.file("inputs.safetensors"), &self.cpu)?;
        Ok(names.into_iter().map(|name| saved[name].clone()).collect())
    }

    fn model(&self) -> Result<(Model, Vec<Tensor>)> {
        let model = Model::load(&self.runtime, self.file("model.onnx"))?;
        let inputs = self.inputs(model.inputs().iter().map(|input| &*input.name))?;
        Ok((model, inputs))
    }

    fn finite(&self) -> Result<f64> {
        let (model, inputs) = self.model()?;
        largest_error(&|inputs| model.call(&self.cpu, &all(inputs)), &inputs)
    }

    fn write_gradients(
        &self,
        mut sources: Vec<(String, Tensor)>,
        body: impl FnOnce() -> Result<Tensor>,
    ) -> Result<()> {
        let tape = Tape::new();
        sources.retain(|(_, source)| source.dtype().is_float());
        sources.iter().try_for_each(|(_, source)| tape.watch(source))?;
        let (output, (names, sources)): (_, (Vec<_>, Vec<_>)) =
            (tape.record(body)?, sources.into_iter().unzip());
        let found = tape.gradient_with(&[(&output, &self.inputs(["seed"])?[0])], &all(&sources))?;
        let found: Vec<_> =
            names.into_iter().zip(found).chain([("output".into(), output)]).collect();
        checkpoint::save(self.runtime.files(), self.file("gradients.safetensors"), &found)
    }

    fn weights(&self) -> Result<()> {
        let (model, inputs) = self.model()?;
        let named = model.inputs().iter().map(|input| input.name.clone()).zip(inputs.clone());
        self.write_gradients(named.chain(model.weights(&self.cpu)?).collect(), || {
            Ok(model.call(&self.cpu, &all(&inputs))?.swap_remove(0))
        })
    }

    fn block(&self) -> Result<()> {
        let (names, inputs) =
            (BLOCK.map(|(name, _)| name), self.inputs(BLOCK.map(|(name, _)| name))?);
        self.write_gradients(
            names.map(String::from).into_iter().zip(inputs.clone()).collect(),
            || transformer_block(&inputs),
        )
    }

    fn retrace(&self) -> Result<()> {
        let model = Model::load(&self.runtime, self.file("model.onnx"))?;
        model.save(&self.runtime, self.file("copy.onnx"))?;
        let names: Vec<_> =
            (0..model.outputs().len()).map(|index| format!("result{index}")).collect();
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        let traced = Function::trace(&self.cpu, model.inputs(), &names, |inputs| {
            model.call(&self.cpu, &all(inputs))
        })?;
        traced.save(&self.runtime, self.file("traced.onnx"))
    }

    /// Each function gives the computation's value and then its gradients. What eager ops give is
    /// saved under the same names, with the inputs.
    fn export(&self) -> Result<()> {
        for computation in computations::all() {
            let inputs = computation.inputs(&self.cpu, DType::F32)?;
            let body = |inputs: &[Tensor]| {
                Ok([computation.run(inputs)?, gradients(&|x| computation.run(x), inputs)?].concat())
            };
            let given: Vec<_> = (0..inputs.len()).map(|index| format!("x{index}")).collect();
            let taken: Vec<_> = ["y".into()]
                .into_iter()
                .chain(given.iter().map(|name| format!("d{name}")))
                .collect();
            let declared: Vec<_> = given
                .iter()
                .zip(&inputs)
                .map(|(name, x)| ValueInfo::new(name, DType::F32, x.shape().to_vec()))
                .collect();
            let [model, values] = ["onnx", "safetensors"]
                .map(|kind| self.file(format!("{}.{kind}", computation.name)));
            let blame = |error: plugbay::Error| error.context(&computation.name);
            let traced = Function::trace(
                &self.cpu,
                &declared,
                &taken.iter().map(String::as_str).collect::<Vec<_>>(),
                body,
            );
            traced.and_then(|function| function.save(&self.runtime, model)).map_err(blame)?;
            let tensors = inputs.iter().cloned().chain(body(&inputs).map_err(blame)?);
            checkpoint::save(
                self.runtime.files(),
                values,
                &given.iter().chain(&taken).zip(tensors).collect::<Vec<_>>(),
            )?;
        }
        Ok(())
    }
}
