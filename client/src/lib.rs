//! An asynchronous client for any KServe v2 inference server, such as Despina or Triton.
//!
//! A [`Client`] calls one server over gRPC, or a Despina cluster over NATS. It must be made and
//! used inside a tokio runtime.
//!
//! ```no_run
//! use despina_client::{Client, Request, ndarray::array};
//!
//! # async fn example() -> despina_client::Result<()> {
//! let client = Client::connect("http://127.0.0.1:8001").await?;
//! let request = Request::new("add_sub")
//!     .input("A", array![[1f32, 2.0, 3.0, 4.0]])
//!     .input("B", array![[1f32, 1.0, 1.0, 1.0]]);
//! let sum = client.infer(request).await?.take("SUM").await?;
//! assert_eq!(sum.view::<f32>()?, array![[2.0, 3.0, 4.0, 5.0]].into_dyn());
//! client.close().await;
//! # Ok(())
//! # }
//! ```
//!
//! # Where to look
//!
//! | To | Use |
//! |---|---|
//! | Set an API key, TLS or a default timeout | [`Client::builder`] |
//! | Make a tensor, or read one | [`Tensor`] |
//! | Call a model that returns one response | [`Client::infer`] |
//! | Call a decoupled model, such as a language model | [`Client::stream`] |
//! | Pass tensors through shared or CUDA memory | [`Region`] |
//! | Leave an output on the server until it is needed | [`Reference`] |
//! | Offer an input that the server then takes from this process | [`Exporter`] |
//! | Decide whether to retry a failed call | [`Error::kind`] |
//!
//! To cancel a call, drop its future or its [`Responses`].
//!
//! This crate knows only the wire protocols. It never depends on the server's models, schedulers
//! or backends.

mod builder;
mod call;
mod client;
mod cluster;
mod error;
mod exporter;
mod metadata;
mod parameters;
mod reference;
mod region;
mod request;
mod response;
#[doc(hidden)]
pub mod shared;
mod tensor;
mod transport;
#[allow(unsafe_code)]
mod zero_copy;

pub use bytes::Bytes;
pub use despina_plane::Route;
pub use despina_tensor::DataType;
pub use half;
pub use ndarray;
pub use serde_json::{Value, json};

pub use self::{
    builder::Builder,
    client::Client,
    error::{Error, ErrorKind, Result},
    exporter::Exporter,
    metadata::{ModelEntry, ModelMetadata, ServerMetadata, TensorMetadata},
    reference::Reference,
    region::Region,
    request::Request,
    response::{Response, Responses},
    tensor::{Element, Tensor},
};

/// The DLPack structures that [`Tensor::to_dlpack`] returns and [`Tensor::from_dlpack`] takes.
pub mod dlpack {
    pub use despina_tensor::dlpack::{Managed, Unversioned, Versioned};
}
