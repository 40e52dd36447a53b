//! Checks that a GPU computes what the CPU does, before a model is served from it.
//!
//! The check runs *miniatures*: tiny models with seeded weights, which have the ops and the options
//! of the model that is being loaded. Their results must be close to the CPU's, and a row must have
//! the same bits alone and in a batch. There is a fixed set of miniatures, so the tests can hold
//! that rounding leaves them well inside their tolerances.

mod compare;
mod decoder;
mod draws;
mod encoder;
mod miniature;
mod seeded;
#[cfg(test)]
mod tests;
mod transcript;

use std::sync::Arc;

use despina_engine::Program;
use despina_models::{
    Quantization,
    encoder::EncoderCheckpoint,
    files::{Tensors, WeightFormat},
};
use despina_tensor::{ErrorKind, Result};
use parking_lot::Mutex;

use self::{encoder::MiniatureEncoder, miniature::Miniature};
use crate::{CudaEncoder, CudaExecutor, CudaOptions, Gpu, product_check};

/// The result of each check that has begun in this process, by the ordinal of its GPU. A result is
/// locked while its check runs, so models that load together run a check once.
static RESULTS: Mutex<Vec<(u32, Check, SharedResult)>> = Mutex::new(Vec::new());

type SharedResult = Arc<Mutex<Option<Result<()>>>>;

#[derive(Clone, Copy, PartialEq)]
enum Check {
    Products(WeightFormat),
    Decoder(Miniature),
    Encoder(MiniatureEncoder),
}

/// Checks all that a decoder with this program and these weights needs of the GPU.
pub fn decoder(
    gpu: &Gpu,
    program: &Program,
    tensors: &Tensors,
    quantization: Option<Quantization>,
) -> Result<()> {
    let products = matrix_formats(tensors, quantization).map(Check::Products);
    let miniatures = Miniature::for_program(program).into_iter().map(Check::Decoder);
    products.chain(miniatures).try_for_each(|check| check.run_once(gpu))
}

/// Checks all that this encoder needs of the GPU.
pub fn encoder(
    gpu: &Gpu,
    checkpoint: &EncoderCheckpoint,
    quantization: Option<Quantization>,
) -> Result<()> {
    let products = matrix_formats(&checkpoint.tensors, quantization).map(Check::Products);
    let miniature = Check::Encoder(MiniatureEncoder::for_spec(&checkpoint.spec));
    products.chain([miniature]).try_for_each(|check| check.run_once(gpu))
}

/// Checks every weight format and every op.
pub fn everything(gpu: &Gpu) -> Result<()> {
    let formats = WeightFormat::ALL.into_iter().map(Check::Products);
    let decoders = Miniature::all().map(Check::Decoder);
    let encoders = MiniatureEncoder::all().map(Check::Encoder);
    // The miniatures have BF16 weights, so a fault in those products is best found first.
    let checks = [Check::Products(WeightFormat::BF16)].into_iter().chain(decoders).chain(encoders);
    checks.chain(formats).try_for_each(|check| check.run_once(gpu))
}

/// Returns each format that a matrix of the model may have once it is loaded.
fn matrix_formats(
    tensors: &Tensors,
    quantization: Option<Quantization>,
) -> impl Iterator<Item = WeightFormat> {
    let matrices = tensors.names().filter_map(|name| tensors.find(name));
    let mut formats: Vec<_> =
        matrices.filter(|tensor| tensor.dims.len() > 1).map(|tensor| tensor.format).collect();
    // An output head gets 8 bits, whatever the other matrices get.
    formats.extend(quantization.map(|_| WeightFormat::Q8_0));
    if quantization == Some(Quantization::Q4_0) {
        formats.push(WeightFormat::Q4_0);
    }
    WeightFormat::ALL.into_iter().filter(move |format| formats.contains(format))
}

impl Check {
    /// A GPU that has failed a check stays failed, since a race may show only now and then. A check
    /// that could not run, as when memory was short, is tried again at the next load.
    fn run_once(self, gpu: &Gpu) -> Result<()> {
        let shared = self.shared_result(gpu.ordinal());
        let mut remembered = shared.lock();
        if let Some(result) = &*remembered {
            return result.clone();
        }
        let result = self.run(gpu).map_err(|error| match error.kind() {
            ErrorKind::Unavailable => error.context("the self-check could not run"),
            _ => error.context("the self-check failed"),
        });
        if !result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable) {
            *remembered = Some(result.clone());
        }
        result
    }

    fn shared_result(self, ordinal: u32) -> SharedResult {
        let mut results = RESULTS.lock();
        let known = results.iter().find(|(gpu, check, _)| (*gpu, *check) == (ordinal, self));
        if let Some((_, _, result)) = known {
            return Arc::clone(result);
        }
        let result = SharedResult::default();
        results.push((ordinal, self, Arc::clone(&result)));
        result
    }

    fn run(self, gpu: &Gpu) -> Result<()> {
        match self {
            Self::Products(format) => product_check::check(gpu, format),
            Self::Decoder(miniature) => check_decoder(gpu, miniature).map(drop),
            Self::Encoder(miniature) => check_encoder(gpu, miniature).map(drop),
        }
    }
}

/// Returns the share of its tolerance that the largest difference from the CPU takes.
fn check_decoder(gpu: &Gpu, miniature: Miniature) -> Result<f32> {
    decoder::check(miniature, |program, tensors| {
        let pages = transcript::pages_needed(&CudaExecutor::kv_geometry_for(&program.kv_layout));
        let max_rows = transcript::MAX_ROWS;
        let options = CudaOptions { threads: 1, quantization: None, pages, max_rows };
        CudaExecutor::load(gpu, program, tensors, &options)
    })
}

/// Returns the share of its tolerance that the largest difference from the CPU takes.
fn check_encoder(gpu: &Gpu, miniature: MiniatureEncoder) -> Result<f32> {
    let checkpoint = miniature.build();
    let mut on_gpu = CudaEncoder::load(gpu, &checkpoint, 1, None, encoder::MAX_ROWS)?;
    encoder::check(miniature, checkpoint, |texts, output| {
        Ok(on_gpu.run(texts, output)?.map(<[f32]>::to_vec).collect())
    })
}
