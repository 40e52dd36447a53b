//! Passes tensors through shared memory, or through a GPU's memory if the second argument is
//! `cuda`.
//!
//! Run it with `cargo run -p despina-client --example regions -- [URL] [cuda]`. The server must be
//! on this machine and serve `add_sub`.

use despina_client::{Client, Request, Result, ndarray::array};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let url = std::env::args().nth(1).unwrap_or("127.0.0.1:8001".to_owned());
    let client = Client::connect(&url).await?;
    // The region holds three tensors of 16 bytes each: the two inputs, and then the output.
    let region = match std::env::args().nth(2).as_deref() {
        Some("cuda") => client.cuda_region(0, 48).await?,
        _ => client.shared_region(48).await?,
    };
    let request = Request::new("add_sub")
        .input("A", region.write(0, &array![[1f32, 2.0, 3.0, 4.0]].into())?)
        .input("B", region.write(16, &array![[1f32, 1.0, 1.0, 1.0]].into())?)
        .output_into("SUM", &region, 32..48);
    let sum = client.infer(request).await?.take("SUM").await?;
    println!("SUM = {}, on GPU {:?}", sum.view::<f32>()?, sum.device());

    // The region is unregistered once nothing holds it, and `close` waits for that.
    drop((sum, region));
    client.close().await;
    Ok(())
}
