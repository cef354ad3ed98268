//! Finding the first op that makes an infinity, and the first that makes a NaN.

use crate::Array;

/// What the floats of some tensors hold.
#[derive(Clone, Copy, Default)]
pub(super) struct Census {
    floats: bool,
    infinity: bool,
    nan: bool,
}

impl Census {
    pub(super) fn of(arrays: &[Array]) -> Self {
        let mut census = Self::default();
        for array in arrays.iter().filter(|array| array.dtype().is_float()) {
            census.floats = true;
            for number in array.numbers() {
                census.infinity |= number.is_infinite();
                census.nan |= number.is_nan();
            }
        }
        census
    }

    pub(super) fn is_finite(self) -> bool {
        !self.infinity && !self.nan
    }
}

/// A line about an infinity, and one about a NaN.
type Lines = [Option<String>; 2];

/// One node of a model may be several ops, and those may make an infinity or a NaN that they then
/// discard. So what a node makes counts only if its last op on floats still gives one.
#[derive(Default)]
pub(super) struct Findings {
    settled: Vec<(usize, String)>,
    node: Option<String>,
    /// What that node's ops have made, and whether the last of them gave such a value.
    made: Lines,
    gives: [bool; 2],
}

impl Findings {
    /// `inputs` matters only where the outputs are not finite.
    pub(super) fn note(
        &mut self,
        node: Option<&str>,
        (inputs, outputs): (Census, Census),
        signature: impl Fn() -> String,
    ) {
        if !outputs.floats {
            return;
        }
        if node.is_none() || node != self.node.as_deref() {
            self.settled = self.so_far();
            (self.node, self.made) = (node.map(String::from), Lines::default());
        }
        let of_nan = match inputs {
            Census { nan: true, .. } => "is given a NaN that no op made, by an input or a constant",
            Census { infinity: true, .. } => "makes a NaN from an infinity",
            _ => "makes a NaN from finite inputs",
        };
        let words = [
            (outputs.infinity && inputs.is_finite())
                .then_some("makes an infinity from finite inputs"),
            outputs.nan.then_some(of_nan),
        ];
        for (line, words) in self.made.iter_mut().zip(words) {
            if let Some(words) = words.filter(|_| line.is_none()) {
                let node = node.map_or_else(String::new, |node| format!("{node}: "));
                *line = Some(format!("{node}{} {words}", signature()));
            }
        }
        self.gives = [!outputs.is_finite(), outputs.nan];
    }

    fn so_far(&self) -> Vec<(usize, String)> {
        let is_new = |kind: usize| self.gives[kind] && self.settled.iter().all(|it| it.0 != kind);
        let made = self.made.iter().enumerate().filter(|(kind, _)| is_new(*kind));
        let made = made.filter_map(|(kind, line)| Some((kind, line.clone()?)));
        self.settled.iter().cloned().chain(made).collect()
    }

    /// In the order in which the ops ran.
    pub(super) fn lines(&self) -> Vec<String> {
        self.so_far().into_iter().map(|(_, line)| line).collect()
    }
}
