//! Leaves an output on the server, and uses it as the next request's input without ever reading it.
//!
//! Run it with `cargo run -p despina-client --example references -- [URL]`. The server must serve
//! `add_sub`.

use despina_client::{Client, Request, Result, ndarray::array};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let url = std::env::args().nth(1).unwrap_or("127.0.0.1:8001".to_owned());
    let client = Client::connect(&url).await?;
    let add_one = || {
        let request = Request::new("add_sub").input("B", array![[1f32, 1.0, 1.0, 1.0]]);
        request.output("SUM").outputs_by_reference(1)
    };
    let mut first = client.infer(add_one().input("A", array![[1f32, 2.0, 3.0, 4.0]])).await?;
    let request = match first.reference("SUM") {
        Some(sum) => add_one().input_reference("A", sum),
        // Triton has no references, so it has sent the bytes instead.
        None => add_one().input("A", first.take("SUM").await?),
    };
    let mut second = client.infer(request).await?;
    let (sum, route) = match second.reference("SUM") {
        Some(reference) => {
            let (sum, route) = reference.take().await?;
            (sum, Some(route))
        }
        None => (second.take("SUM").await?, None),
    };
    println!("SUM = {}, by {route:?}", sum.view::<f32>()?);
    client.close().await;
    Ok(())
}
