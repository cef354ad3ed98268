//! The steps of a `plugbay.FusedElementwise`, and the source of a kernel that takes them.

use std::fmt::Write;

use plugbay_api::kernel::Node;
use plugbay_api::{DType, Error, Result};

use crate::device::Gpu;
use crate::kernels::elementwise::{Op, known};
use crate::modules::catalog::COMPARABLE;
use crate::modules::parameters::type_name;

pub struct Step {
    pub dtype: DType,
    pub op: Op,
    pub operands: Vec<usize>,
}

pub struct Program {
    pub inputs: Vec<DType>,
    pub steps: Vec<Step>,
}

impl Program {
    /// `Unimplemented` if some step has no kernel of its own here.
    pub fn of(node: &Node<Gpu>) -> Result<Self> {
        let inputs = (0..node.input_count()).map(|index| Ok(node.input(index)?.dtype()));
        let mut program = Self { inputs: inputs.collect::<Result<_>>()?, steps: Vec::new() };
        for text in String::from_utf8_lossy(node.attribute("steps").string()?).split(';') {
            let lacking = || Error::unimplemented(format!("it does not take the step {text:?}"));
            program.steps.push(program.parse(text).ok_or_else(lacking)?);
        }
        Ok(program)
    }

    fn dtype(&self, value: usize) -> Option<DType> {
        self.inputs.iter().copied().chain(self.steps.iter().map(|step| step.dtype)).nth(value)
    }

    /// None of the text reaches a kernel's source, only what it is recognised as.
    fn parse(&self, text: &str) -> Option<Step> {
        let words: Vec<_> = text.split_whitespace().collect();
        let [dtype, name, rest @ ..] = &words[..] else { return None };
        let dtype = COMPARABLE.iter().copied().find(|known| known.to_string() == *dtype)?;
        let operands: Vec<usize> = rest.iter().map_while(|word| word.parse().ok()).collect();
        let attribute =
            |key: &str| rest.iter().find_map(|it| it.strip_prefix(key)?.strip_prefix('='));
        let number =
            |key| attribute(key).and_then(|it| it.parse::<f64>().ok()).unwrap_or(0.0) as f32;
        let name = if attribute("approximate") == Some("tanh") { "GeluTanh" } else { name };
        let name = known(name, self.dtype(*operands.last()?)?)?;
        let op = Op { name, coefficients: [number("alpha"), number("beta")] };
        Some(Step { dtype, op, operands })
    }

    /// That of the kernel `generated`.
    pub fn source(&self) -> String {
        let (mut types, mut parameters, mut body) = (String::new(), Vec::new(), String::new());
        for (number, &dtype) in self.inputs.iter().enumerate() {
            types += &format!(", {}", type_name(dtype));
            parameters.push(format!("Wide<{}> v{number}", type_name(dtype)));
        }
        for (number, Step { dtype, op, operands }) in (self.inputs.len()..).zip(&self.steps) {
            let count = match op.name {
                "HardSigmoid" => 2,
                name => usize::from(name == "LeakyRelu"),
            };
            let numbers = op.coefficients[..count]
                .iter()
                .map(|it| format!("__uint_as_float({}u)", it.to_bits()));
            let arguments =
                Vec::from_iter(operands.iter().map(|it| format!("v{it}")).chain(numbers));
            let (ty, arguments) = (type_name(*dtype), arguments.join(", "));
            let result = match op.name {
                "Cast" => format!("cast<{ty}>({arguments})"),
                name => format!("narrow<{ty}>(op::{name}({arguments}))"),
            };
            writeln!(body, "        auto v{number} = widen({result});")
                .expect("a string takes any text");
        }
        let last = self.inputs.len() + self.steps.len() - 1;
        let y = self.dtype(last).map(type_name).unwrap_or_default();
        format!(
            "#include \"elementwise.cuh\"\n\nKERNEL(generated, Map) {{\n    map<{y}{types}>(p, []({}) {{\n\
             {body}        return v{last};\n    }});\n}}\n",
            parameters.join(", ")
        )
    }
}
