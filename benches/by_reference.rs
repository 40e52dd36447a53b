//! Generates the load of `transfer.py` for tensors by reference, which perf_analyzer cannot send.

use std::time::{Duration, Instant};

use clap::Parser;
use despina_client::{Client, Exporter, Request, Result, Route, Tensor, ndarray::Array1};

#[derive(Parser)]
struct Arguments {
    /// The server's gRPC address
    address: String,
    /// The number of floats in each tensor
    floats: usize,
    /// The number of requests at once
    concurrency: usize,
    /// How long to send requests for
    seconds: u64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Arguments { address, floats, concurrency, seconds } = Arguments::parse();
    let end = Instant::now() + Duration::from_secs(seconds);
    let client = Client::connect(&address).await?;
    let exporter = Exporter::bind(([127, 0, 0, 1], 0).into()).await?;
    let input = Tensor::from((0..floats).map(|index| index as f32).collect::<Array1<_>>());
    let call_until_end = async |_| -> Result<()> {
        while Instant::now() < end {
            let request = Request::new("echo").input_reference("X", exporter.offer(&input)?);
            let min_bytes = 1;
            let mut response = client.infer(request.outputs_by_reference(min_bytes)).await?;
            let reference = response.reference("Y").expect("the request asked for a reference");
            let (output, route) = reference.take().await?;
            assert_eq!(route, Route::Mapping);
            assert_eq!(output.view::<f32>()?[floats - 1], (floats - 1) as f32);
        }
        Ok(())
    };
    futures_util::future::try_join_all((0..concurrency).map(call_until_end)).await?;
    client.close().await;
    Ok(())
}
