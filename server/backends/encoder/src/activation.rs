//! The activation functions that follow a `Dense` module or a cross-encoder's logits.

use despina_tensor::{Error, Quoted, Result};

/// An activation function of a head. A variant's position is hashed into the model's identity, so a
/// new variant goes last.
#[derive(Clone, Copy)]
pub enum HeadActivation {
    Identity,
    Sigmoid,
    Tanh,
    Relu,
}

impl HeadActivation {
    /// Parses the full name of a PyTorch class, such as `torch.nn.modules.activation.Tanh`.
    pub fn from_class_path(path: &str) -> Result<Self> {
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

    pub fn apply(self, value: f32) -> f32 {
        match self {
            Self::Identity => value,
            Self::Sigmoid => (1.0 + (-value).exp()).recip(),
            Self::Tanh => value.tanh(),
            Self::Relu => value.max(0.0),
        }
    }
}
