//! From a text's states to its vector or its scores.

use despina_cpu::apply_dense;
use despina_models::encoder::DenseWeights;
use despina_tensor::{Error, Quoted, Result};
use despina_text::portable::Identity;

use crate::pooling::Pooling;

pub struct Head {
    /// Their results are joined.
    pub poolings: Vec<Pooling>,
    pub steps: Vec<Step>,
}

pub enum Step {
    Dense(DenseWeights),
    Activate(Activation),
    Normalize,
    /// Keeps at most so many dimensions.
    Truncate(usize),
}

#[derive(Clone, Copy)]
pub enum Activation {
    Identity,
    Sigmoid,
    Tanh,
    Relu,
}

impl Head {
    pub fn needs_only_the_first(&self) -> bool {
        self.poolings == [Pooling::First]
    }

    pub fn dimensions(&self, width: usize) -> usize {
        self.steps.iter().fold(width * self.poolings.len(), |size, step| match step {
            Step::Dense(dense) => dense.outputs(),
            Step::Truncate(most) => size.min(*most),
            Step::Activate(_) | Step::Normalize => size,
        })
    }

    pub fn apply(&self, rows: &[&[f32]]) -> Vec<f32> {
        let mut vector =
            Vec::from_iter(self.poolings.iter().flat_map(|pooling| pooling.apply(rows)));
        for step in &self.steps {
            match step {
                Step::Dense(dense) => vector = apply_dense(dense, &vector),
                Step::Activate(activation) => {
                    vector.iter_mut().for_each(|value| *value = activation.apply(*value));
                }
                Step::Normalize => despina_text::encoding::normalize(&mut vector),
                Step::Truncate(most) => vector.truncate(*most),
            }
        }
        vector
    }

    /// Adds all that it computes to the identity of the network under it.
    pub fn extend_identity(&self, network: Identity) -> Identity {
        let poolings = Vec::from_iter(self.poolings.iter().map(|&pooling| pooling as u8));
        self.steps.iter().fold(network.with(&poolings), |identity, step| match step {
            Step::Dense(dense) => {
                let values = dense.weights.iter().chain(&dense.biases);
                identity
                    .with(b"dense")
                    .with(&Vec::from_iter(values.flat_map(|it| it.to_le_bytes())))
            }
            Step::Activate(activation) => identity.with(b"activate").with(&[*activation as u8]),
            Step::Normalize => identity.with(b"normalize"),
            Step::Truncate(most) => identity.with(b"truncate").with(&(*most as u64).to_le_bytes()),
        })
    }
}

impl Activation {
    /// From the full name of a PyTorch class.
    pub fn named(path: &str) -> Result<Self> {
        match path.strip_prefix("torch.").and_then(|path| path.rsplit('.').next()) {
            Some("Identity") => Ok(Self::Identity),
            Some("Sigmoid") => Ok(Self::Sigmoid),
            Some("Tanh") => Ok(Self::Tanh),
            Some("ReLU") => Ok(Self::Relu),
            _ => Err(Error::unsupported(format!(
                "activation {} is not supported; torch.nn's Identity, Sigmoid, Tanh and ReLU are",
                Quoted(path)
            ))),
        }
    }

    fn apply(self, value: f32) -> f32 {
        match self {
            Self::Identity => value,
            Self::Sigmoid => (1.0 + (-value).exp()).recip(),
            Self::Tanh => value.tanh(),
            Self::Relu => value.max(0.0),
        }
    }
}
