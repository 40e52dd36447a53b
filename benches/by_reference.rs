//! The load of `transfer.py` for references, which perf_analyzer cannot send.
//!
//! Arguments: the server's gRPC address, a count of floats, and seconds.

use std::time::{Duration, Instant};

use despina_client::{Client, Exporter, Request, Result, Route, Tensor, ndarray::Array1};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [address, count, seconds] = &arguments[..] else { panic!("ADDRESS FLOATS SECONDS") };
    let count: usize = count.parse().expect("a count of floats");
    let end = Instant::now() + Duration::from_secs(seconds.parse().expect("whole seconds"));

    let client = Client::connect(address).await?;
    let exporter = Exporter::bind(([127, 0, 0, 1], 0).into()).await?;
    let input = Tensor::from(Array1::from_iter((0..count).map(|at| at as f32)));
    while Instant::now() < end {
        let request = Request::new("echo").input_reference("X", exporter.offer(&input)?);
        let mut response = client.infer(request.outputs_by_reference(1)).await?;
        let (output, route) = response.reference("Y").expect("it was asked for").take().await?;
        assert_eq!((route, output.view::<f32>()?[count - 1]), (Route::Mapping, (count - 1) as f32));
    }
    client.close().await;
    Ok(())
}
