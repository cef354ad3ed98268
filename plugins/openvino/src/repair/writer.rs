//! Rewrites the nodes whose edge cases OpenVINO gets wrong, but which no model can do without.
//!
//! Its kernels turn a NaN into a number in Relu, Exp, Clip and whatever takes a maximum, so bad data
//! would give a result that looks sound. Its optimiser does arithmetic on float16 constants in
//! float16, and fuses some graphs that only look like attention.

use std::collections::BTreeSet;

use super::facts::Facts;
use super::onnx::{self, Attribute, Node};

/// Nodes with the same meaning, and the values that must be outputs, so that nothing is fused across
/// them. If `is_cautious`, they are slower, and no run of them is refused for its sizes.
pub fn rewrite(nodes: &[Node], facts: &Facts, is_cautious: bool) -> (Vec<Node>, BTreeSet<String>) {
    let (unfused, origin) = Default::default();
    let mut writer = Writer { nodes: vec![], unfused, facts, is_cautious, origin };
    for name in facts.given.iter().filter(|&name| facts.halves.contains(name)) {
        writer.convert(name.clone(), writer.widened(name), onnx::FLOAT);
    }
    for node in nodes {
        writer.rewrite(node);
    }
    writer.unfused.retain(|it| !facts.outputs.contains(it));
    (writer.nodes, writer.unfused)
}

/// With AVX-512, OpenVINO's Gelu is infinite for the largest numbers, NaN for an infinity, and rough
/// for negative ones.
fn gelu_is_unsound() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512f");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Writes nodes in which every float is a float32.
struct Writer<'a> {
    nodes: Vec<Node>,
    unfused: BTreeSet<String>,
    facts: &'a Facts,
    is_cautious: bool,
    /// The node that is being rewritten, after which the new ones are named.
    origin: String,
}

impl Writer<'_> {
    fn rewrite(&mut self, node: &Node) {
        self.origin.clone_from(&node.name);
        self.keep_apart(node);
        self.write(node);
        let outputs = node.output.iter().map(|it| self.widened(it)).collect();
        self.nodes.last_mut().expect("each op is written as some node").output = outputs;
        let facts = self.facts;
        let is_rounded = |it: &&String| facts.halves.contains(*it) && facts.outputs.contains(*it);
        for output in node.output.iter().filter(is_rounded) {
            self.convert(self.widened(output), output.clone(), onnx::FLOAT16);
        }
    }

    fn keep_apart(&mut self, node: &Node) {
        let facts = self.facts;
        let broadcasts = || facts.shapes[&node.input[0]] != facts.shapes[&node.input[1]];
        if facts.is_open_residual(node) && (self.is_cautious || broadcasts()) {
            let convolved = node.input.iter().filter(|&it| facts.convolved.contains(it));
            let convolved: Vec<_> = convolved.map(|it| self.widened(it)).collect();
            self.unfused.extend(convolved);
        } else if self.is_cautious && facts.may_have_no_depth(node) {
            self.unfused.insert(self.widened(&node.output[0]));
        }
    }

    /// Adds nodes, of which the last gives what `node` did.
    fn write(&mut self, node: &Node) {
        let x = &node.input[0];
        match node.op_type.as_str() {
            // Both steps still fuse into a convolution or a product. The second turns −0 into 0.
            "Relu" => {
                let y = self.add_with("Elu", &[x], vec![Attribute::float("alpha", 0.0)]);
                self.add("Abs", &[&y]);
            }
            "Clip" => self.clip(node),
            "Exp" | "Max" | "Min" => {
                let y = self.again(node, x);
                self.keep_nans(y, &node.input);
            }
            "Cast" if node.int("to") == Some(onnx::BOOL) => {
                let number = self.add_with("Cast", &[x], vec![Attribute::int("to", onnx::FLOAT)]);
                let zero = self.number(0.0);
                let is_zero = self.add("Equal", &[&number, &zero]);
                self.add("Not", &[&is_zero]);
            }
            "Cast" => _ = self.add_with("Cast", &[x], vec![Attribute::int("to", onnx::FLOAT)]),
            "Div" => self.division(node),
            // OpenVINO takes any two attentions that are added for the heads of one.
            "Add" | "Sub" if node.input.iter().all(|it| self.facts.attended.contains(it)) => {
                self.again_disguised(node);
            }
            // It saves such a rotation without the width of its tables, and then reads beyond them.
            "Concat" if self.facts.may_end_rotation(node) => self.again_disguised(node),
            // It would make a Swish, and then refuse its factor.
            "Sigmoid" if self.facts.scaled.contains(x) => self.again_disguised(node),
            "AveragePool" => {
                let x = self.image(node);
                self.again(node, &x);
            }
            "Conv" | "ConvTranspose" => self.convolution(node),
            // Its own kernel, once fused with others, overwrites its input.
            "IsNaN" => {
                let is_number = self.add("Equal", &[x, x]);
                self.add("Not", &[&is_number]);
            }
            "Erf" if self.facts.not_added_to_one.contains(&node.output[0]) => self.erf(x),
            "Erf" if gelu_is_unsound() => _ = self.unfused_erf(x),
            "Gelu" if gelu_is_unsound() && !node.is_approximate() => self.gelu(x),
            // OpenVINO infers the second size, which it cannot if the first is 0.
            "Flatten" if let [..0, width] = self.facts.shapes[&node.output[0]][..] => {
                let sizes = self.list(vec![-1, width]);
                self.add("Reshape", &[x, &sizes]);
            }
            // With AVX-512, these two hold for a NaN.
            "Greater" => _ = self.add("Less", &[&node.input[1], x]),
            "GreaterOrEqual" => _ = self.add("LessOrEqual", &[&node.input[1], x]),
            "IsInf" => self.is_infinite(node),
            // With nothing below 0, a window's mean is NaN only if it has one. That costs less.
            "MaxPool" if self.facts.rectified.contains(x) => {
                let y = self.again(node, x);
                let mean = self.again(&Node { op_type: "AveragePool".into(), ..node.clone() }, x);
                let is_number = self.add("Equal", &[&mean, &mean]);
                self.add("Where", &[&is_number, &y, &mean]);
            }
            "MaxPool" | "ReduceMax" => self.maximum(node),
            // OpenVINO's patterns for norms take it that the axes are kept.
            "ReduceMean" | "ReduceSum" if node.int("keepdims") == Some(0) => {
                let y = self.again(node, x);
                self.disguised(&y);
            }
            "Softmax" => self.softmax(node),
            "Gemm" | "MatMul" => self.product(node),
            "InstanceNormalization" | "LayerNormalization" => self.normalization(node),
            _ => _ = self.again(node, x),
        }
    }

    /// `x`, after an identity through which OpenVINO's patterns do not see.
    fn disguised(&mut self, x: &str) -> String {
        self.add_with("LeakyRelu", &[x], vec![Attribute::float("alpha", 1.0)])
    }

    fn again_disguised(&mut self, node: &Node) {
        let x = self.disguised(&node.input[0]);
        self.again(node, &x);
    }

    /// The input of a convolution or a pool. OpenVINO adds a Pad before it to the op's own pads,
    /// which is wrong if those crop the result or are not used.
    fn image(&mut self, node: &Node) -> String {
        let (x, takes_pads) =
            (&node.input[0], node.op_type != "ConvTranspose" && !node.pads_itself());
        if self.facts.padded.contains(x) && !takes_pads { self.disguised(x) } else { x.clone() }
    }

    /// `y`, with a NaN wherever an operand has one.
    fn keep_nans<'n>(&mut self, mut y: String, operands: impl IntoIterator<Item = &'n String>) {
        for operand in operands {
            let is_number = self.add("Equal", &[operand, operand]);
            y = self.add("Where", &[&is_number, &y, operand]);
        }
    }

    /// For a missing bound OpenVINO has the largest finite number, which would hide an infinity.
    fn clip(&mut self, node: &Node) {
        let (x, facts) = (&node.input[0], self.facts);
        let stated = |index: usize| node.input.get(index).filter(|it| !it.is_empty());
        let [low, high] = [(1, f32::NEG_INFINITY), (2, f32::INFINITY)]
            .map(|(index, bound)| stated(index).cloned().unwrap_or_else(|| self.number(bound)));
        let y = self.add("Clip", &[x, &low, &high]);
        let bounds = (1..3).filter_map(stated).filter(|&it| !facts.constants.contains(it));
        self.keep_nans(y, bounds.chain([x]));
    }

    /// OpenVINO multiplies by the reciprocal, and a subnormal number may have none. So both sides are
    /// then scaled up. No root is so small, nor a constant that OpenVINO gets as one.
    fn division(&mut self, node: &Node) {
        let (facts, y) = (self.facts, &node.output[0]);
        let [mut x, mut divisor] = [0, 1].map(|it| node.input[it].clone());
        let is_root = facts.roots.contains(&divisor);
        if !is_root && !facts.constants.contains(&divisor) {
            let [least, boost, one] =
                [f32::MIN_POSITIVE, f32::EPSILON.recip(), 1.0].map(|it| self.number(it));
            let size = self.add("Abs", &[&divisor]);
            let is_subnormal = self.add("Less", &[&size, &least]);
            let scale = self.add("Where", &[&is_subnormal, &boost, &one]);
            [x, divisor] = [x, divisor].map(|it| self.add("Mul", &[&it, &scale]));
        }
        let rough = self.add("Div", &[&x, &divisor]);
        if facts.rounds || facts.outputs.contains(y) || facts.decisive.contains(y) && !is_root {
            self.correct_quotient(&x, &divisor, rough);
        }
    }

    /// By the reciprocal, 41 / 41 is just under 1, which matters if it is then rounded. The remainder
    /// is found from exact products, and corrects that.
    fn correct_quotient(&mut self, x: &str, divisor: &str, rough: String) {
        let (factors, mut remainder) = (self.split(divisor), x.to_owned());
        for part in self.split(&rough) {
            for factor in &factors {
                let product = self.add("Mul", &[&part, factor]);
                remainder = self.add("Sub", &[&remainder, &product]);
            }
        }
        let correction = self.add("Div", &[&remainder, divisor]);
        let exact = self.add("Add", &[&rough, &correction]);
        // It is not, if anything on the way was infinite.
        let [small, large] = [&correction, &rough].map(|it| self.add("Abs", &[it]));
        let is_sound = self.add("Less", &[&small, &large]);
        self.add("Where", &[&is_sound, &exact, &rough]);
    }

    /// Veltkamp's split into two numbers of 12 bits, the larger first.
    fn split(&mut self, x: &str) -> [String; 2] {
        let factor = self.number(4097.0);
        let scaled = self.add("Mul", &[x, &factor]);
        let excess = self.add("Sub", &[&scaled, x]);
        let high = self.add("Sub", &[&scaled, &excess]);
        let low = self.add("Sub", &[x, &high]);
        [high, low]
    }

    /// A bias that is not constant is a residual like any other.
    fn convolution(&mut self, node: &Node) {
        let (x, weights) = (&self.image(node), &node.input[1]);
        match node.input.get(2).filter(|&it| !it.is_empty() && !self.facts.constants.contains(it)) {
            None => _ = self.again(node, x),
            Some(bias) => {
                let y = self.add_with(&node.op_type, &[x, weights], node.attribute.clone());
                let spatial = self.list((1..self.facts.shapes[weights].len() as i64 - 1).collect());
                let bias = self.add("Unsqueeze", &[bias, &spatial]);
                self.add("Add", &[&y, &bias]);
                self.unfused.insert(y);
            }
        }
    }

    /// OpenVINO's error is absolute, which is enough for a GELU. Near 0, Taylor's series is used.
    fn erf(&mut self, x: &str) {
        let term = |divisor: f32| std::f32::consts::FRAC_2_SQRT_PI / divisor;
        let (square, mut sum) = (self.add("Mul", &[x, x]), self.number(term(-1320.0)));
        for divisor in [216.0, -42.0, 10.0, -3.0, 1.0] {
            let (product, term) = (self.add("Mul", &[&sum, &square]), self.number(term(divisor)));
            sum = self.add("Add", &[&product, &term]);
        }
        let (near, far) = (self.add("Mul", &[&sum, x]), self.add("Erf", &[x]));
        let limit = self.number(0.25);
        let is_near = self.add("Less", &[&square, &limit]);
        self.add("Where", &[&is_near, &near, &far]);
    }

    /// An Erf of which OpenVINO cannot make a Gelu.
    fn unfused_erf(&mut self, x: &str) -> String {
        let y = self.add("Erf", &[x]);
        self.disguised(&y)
    }

    fn gelu(&mut self, x: &str) {
        let [factor, half] = [std::f32::consts::FRAC_1_SQRT_2, 0.5].map(|it| self.number(it));
        let scaled = self.add("Mul", &[x, &factor]);
        let erf = self.unfused_erf(&scaled);
        let halved = self.add("Mul", &[&erf, &half]);
        let share = self.add("Add", &[&halved, &half]);
        self.add("Mul", &[x, &share]);
    }

    /// A float16 is held as a float32, which stays finite where rounding it would not.
    fn is_infinite(&mut self, node: &Node) {
        let least =
            if self.facts.halves.contains(&node.input[0]) { 65520.0 } else { f32::INFINITY };
        let x = node.input[0].clone();
        let size = match ["detect_negative", "detect_positive"].map(|it| node.int(it) != Some(0)) {
            [true, true] => self.add("Abs", &[&x]),
            [true, false] => self.add("Neg", &[&x]),
            _ => x,
        };
        let least = self.number(least);
        self.add("LessOrEqual", &[&least, &size]);
    }

    /// OpenVINO's maximum skips NaNs, and starts from the lowest finite number. So a second one, of
    /// each element's class, says where the first is wrong.
    fn maximum(&mut self, node: &Node) {
        let x = &node.input[0];
        let [lowest, zero, one, two, nan] =
            [f32::NEG_INFINITY, 0.0, 1.0, 2.0, f32::NAN].map(|it| self.number(it));
        let (is_number, is_lowest) = (self.add("Equal", &[x, x]), self.add("Equal", &[x, &lowest]));
        let class = self.add("Where", &[&is_lowest, &zero, &one]);
        let class = self.add("Where", &[&is_number, &class, &two]);
        let (y, class) = (self.again(node, x), self.again(node, &class));
        let (has_nan, has_none) =
            (self.add("Greater", &[&class, &one]), self.add("Less", &[&class, &one]));
        let y = self.add("Where", &[&has_none, &lowest, &y]);
        self.add("Where", &[&has_nan, &nan, &y]);
    }

    /// A row that should be all NaN has some zeros, so it is divided by its sum. A product spreads the
    /// NaN by itself, and is left so that OpenVINO still finds attention.
    fn softmax(&mut self, node: &Node) {
        let (x, axis) = (&node.input[0], node.int("axis").unwrap_or(-1));
        let is_last = axis == -1 || axis + 1 == self.facts.shapes[x].len() as i64;
        let y = self.again(node, x);
        if !is_last || self.facts.exposed.contains(&node.output[0]) {
            let axes = self.list(vec![axis]);
            let sum = self.add("ReduceSum", &[&y, &axes]);
            self.add("Div", &[&y, &sum]);
        }
    }

    fn product(&mut self, node: &Node) {
        let (left, [_, depth]) = (&node.input[0], self.facts.depths(node));
        let axis = self.facts.shapes[left].len() - 1 - usize::from(node.is_set("transA"));
        let left = self.checked(left, axis, &[depth]);
        self.again(node, &left);
    }

    fn normalization(&mut self, node: &Node) {
        let (x, sizes) = (&node.input[0], &self.facts.shapes[&node.input[1]]);
        let is_layer = node.op_type == "LayerNormalization";
        let axis = if is_layer { self.facts.shapes[x].len() - sizes.len() } else { 1 };
        let x = self.checked(x, axis, sizes);
        self.again(node, &x);
    }

    /// `x`, which must have these sizes from `axis` on. OpenVINO does not check an unknown size against
    /// that of weights, and would broadcast it or read out of bounds. A Reshape does.
    fn checked(&mut self, x: &str, axis: usize, sizes: &[i64]) -> String {
        let shape = &self.facts.shapes[x];
        if !shape[axis..].iter().zip(sizes).any(|(&own, &size)| own < 0 && size >= 0) {
            return x.into();
        }
        let mut wanted = vec![0; shape.len()];
        wanted[axis..][..sizes.len()].copy_from_slice(sizes);
        let wanted = self.list(wanted);
        self.add("Reshape", &[x, &wanted])
    }

    /// The same op on another first input.
    fn again(&mut self, node: &Node, first: &str) -> String {
        let mut inputs: Vec<_> = node.input.iter().map(String::as_str).collect();
        inputs[0] = first;
        if self.is_cautious && self.facts.may_pool_nothing(node) {
            return self.pool_padded(node, first);
        }
        self.add_with(&node.op_type, &inputs, node.attribute.clone())
    }

    /// Pools one more image than there are, and drops it.
    fn pool_padded(&mut self, node: &Node, x: &str) -> String {
        let rank = self.facts.shapes[&node.input[0]].len();
        let pads = self.list((0..2 * rank).map(|index| i64::from(index == rank)).collect());
        let padded = self.add("Pad", &[x, &pads]);
        let y = self.add_with(&node.op_type, &[&padded], node.attribute.clone());
        let (first, last) = (self.list(vec![0]), self.list(vec![-1]));
        self.add("Slice", &[&y, &first, &last, &first])
    }

    /// The float32 that stands for a float16. Any other value stands for itself.
    fn widened(&self, name: &str) -> String {
        if self.facts.halves.contains(name) { format!("{name}/wide") } else { name.into() }
    }

    fn convert(&mut self, from: String, to: String, dtype: i64) {
        let (name, attribute) = (format!("Cast/{to}"), vec![Attribute::int("to", dtype)]);
        let (input, output) = (vec![from], vec![to]);
        self.nodes.push(Node { input, output, name, op_type: "Cast".into(), attribute });
    }

    fn number(&mut self, value: f32) -> String {
        self.add_with("Constant", &[], vec![Attribute::float("value_float", value)])
    }

    fn list(&mut self, values: Vec<i64>) -> String {
        self.add_with("Constant", &[], vec![Attribute::ints("value_ints", values)])
    }

    fn add(&mut self, op: &str, inputs: &[&str]) -> String {
        self.add_with(op, inputs, vec![])
    }

    /// Adds a node with one output, and gives that. No name of the host's has a slash.
    fn add_with(&mut self, op: &str, inputs: &[&str], attribute: Vec<Vec<u8>>) -> String {
        let name = format!("{}/{}", self.origin, self.nodes.len());
        let (input, output) =
            (inputs.iter().map(|it| self.widened(it)).collect(), vec![name.clone()]);
        self.nodes.push(Node { input, output, name: name.clone(), op_type: op.into(), attribute });
        name
    }
}
