//! The UCI digits, split into images to learn from and images to be judged on.

use plugbay::{DType, Result, Runtime, Tensor, checkpoint};

pub const BATCH: usize = 64;
const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/digits.npz");

/// On the CPU.
pub struct Digits {
    pub images: Tensor,
    pub labels: Tensor,
}

impl Digits {
    /// The images to train on, and every fourth one, which is held out.
    pub fn load(runtime: &Runtime) -> Result<(Self, Self)> {
        let file = checkpoint::load(runtime.files(), FILE, &runtime.device("cpu")?)?;
        let all = Self {
            images: file["images"].cast(DType::F32)?,
            labels: file["labels"].cast(DType::I64)?,
        };
        let (training, held_out) = (0..all.labels.shape()[0]).partition(|index| index % 4 != 0);
        Ok((all.take(training)?, all.take(held_out)?))
    }

    fn take(&self, indices: Vec<i64>) -> Result<Self> {
        let indices = self.images.device().tensor_of(&[indices.len() as i64], indices)?;
        Ok(Self {
            images: self.images.gather(0, &indices)?,
            labels: self.labels.gather(0, &indices)?,
        })
    }

    /// The images and labels of a step. They follow from the seed, so a resumed run sees the same.
    pub fn batch(&self, seed: u64, step: u64) -> Result<(Tensor, Tensor)> {
        let mut random = fastrand::Rng::with_seed(fastrand::Rng::with_seed(seed).u64(..) ^ step);
        let batch =
            self.take((0..BATCH).map(|_| random.i64(0..self.labels.shape()[0])).collect())?;
        Ok((batch.images, batch.labels))
    }
}
