//! A client for any KServe v2 server, such as Despina or Triton, over gRPC, or for a Despina
//! cluster over NATS. It needs a tokio runtime.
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
//! Dropping a call's future or stream cancels it. A large tensor need not cross the socket: see
//! [`Region`] for shared and CUDA memory, and [`Reference`] for tensors that are taken lazily.

mod builder;
mod client;
mod cluster;
mod error;
mod exporter;
mod metadata;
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

/// The wrappers that [`Tensor::to_dlpack`] and [`Tensor::from_dlpack`] take.
pub mod dlpack {
    pub use despina_tensor::dlpack::{Managed, Unversioned, Versioned};
}
