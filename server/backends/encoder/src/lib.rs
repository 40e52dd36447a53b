//! The `encoder` backend, which serves embedding models and cross-encoders (rerankers).
//!
//! As in sentence-transformers, a model is a transformer and then a head. An *input* is one text or
//! one pair of texts. The transformer turns an input's tokens into hidden states, and the head
//! turns those states into one *vector*, which is an embedding or a list of scores.
//!
//! # How a model loads
//!
//! | File | What it does |
//! |---|---|
//! | [`backend`] | Answers the repository's calls, and drives the rest of the load. |
//! | [`settings`] | Reads `model.json` and the config's parameters. |
//! | [`files`] | Finds the model's files, in a folder or on the hub. |
//! | [`architecture`] | Tells from config.json whether the model is an encoder that we can serve. |
//! | [`modules`] | Reads the files that sentence-transformers adds, such as modules.json. |
//! | [`checkpoint`] | Chooses between safetensors and an ONNX export. |
//! | [`definition`] | Combines all of these into a checked model, which is not yet loaded. |
//! | [`tensors`] | Writes the model's input and output tensors into its config. |
//! | [`load_plan`] | Loads the transformer, on GPUs or on the CPU. |
//!
//! # How a request travels
//!
//! 1. The [`scheduler`] admits the request, if the model's queue has room.
//! 2. On one thread, the [`tokenizer_loop`] turns the [`request`] into inputs, a text at a time.
//!    It passes the request to one of the model's [`instances`].
//! 3. On that instance's thread, the [`batch_loop`] asks the [`batcher`] which inputs run next.
//! 4. The [`encoder`] runs that batch through our own engine or an [`onnx`] export, and then through
//!    the [`head`], with its [`pooling`] and each [`activation`].
//! 5. The batch loop answers the request once each of its inputs has a vector.
//!
//! This crate must never know about a frontend or a wire format. Requests reach it as tensors.

mod activation;
mod architecture;
mod backend;
mod batch_loop;
mod batcher;
mod checkpoint;
mod definition;
mod encoder;
mod files;
mod head;
mod instances;
mod load_plan;
mod modules;
mod onnx;
mod pooling;
mod request;
mod scheduler;
mod settings;
mod tensors;
mod tokenizer_loop;

pub use self::backend::EncoderBackend;
