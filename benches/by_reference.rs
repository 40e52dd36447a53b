//! The load of `transfer.py` for references, which perf_analyzer cannot send.
//!
//! Arguments: the server's gRPC address, a count of floats, the requests at once, and seconds.

use std::time::{Duration, Instant};

use despina_client::{Client, Exporter, Request, Result, Route, Tensor, ndarray::Array1};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let number = |at| -> usize {
        let argument = std::env::args().nth(at).and_then(|text| text.parse().ok());
        argument.expect("the arguments are ADDRESS FLOATS CONCURRENCY SECONDS")
    };
    let (count, end) = (number(2), Instant::now() + Duration::from_secs(number(4) as u64));
    let client = Client::connect(&std::env::args().nth(1).unwrap_or_default()).await?;
    let exporter = Exporter::bind(([127, 0, 0, 1], 0).into()).await?;
    let input = Tensor::from(Array1::from_iter((0..count).map(|at| at as f32)));
    let caller = async |_| {
        while Instant::now() < end {
            let request = Request::new("echo").input_reference("X", exporter.offer(&input)?);
            let mut response = client.infer(request.outputs_by_reference(1)).await?;
            let (output, route) = response.reference("Y").expect("it was asked for").take().await?;
            assert_eq!(
                (route, output.view::<f32>()?[count - 1]),
                (Route::Mapping, (count - 1) as f32)
            );
        }
        Ok(()) as Result<()>
    };
    futures_util::future::try_join_all((0..number(3)).map(caller)).await?;
    client.close().await;
    Ok(())
}
