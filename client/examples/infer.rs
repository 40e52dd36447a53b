//! Lists a server's models, and calls one of them.
//!
//! Run it with `cargo run -p despina-client --example infer -- [URL]`. The server must serve
//! `add_sub`.

use std::time::Duration;

use despina_client::{Client, Request, Result, ndarray::array};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let url = std::env::args().nth(1).unwrap_or("127.0.0.1:8001".to_owned());
    let client = Client::builder(&url).timeout(Duration::from_secs(30)).connect().await?;
    let server = client.metadata().await?;
    println!("{} {}, ready: {}", server.name, server.version, client.is_ready().await?);
    for model in client.models().await? {
        println!("  {} {}", model.name, model.state);
    }
    for input in client.model_metadata("add_sub", None).await?.inputs {
        println!("add_sub takes {}: {} {:?}", input.name, input.data_type, input.shape);
    }

    let request = Request::new("add_sub")
        .version(1)
        .input("A", array![[1f32, 2.0, 3.0, 4.0]])
        .input("B", array![[1f32, 1.0, 1.0, 1.0]]);
    let mut response = client.infer(request).await?;
    for name in ["SUM", "DIFF"] {
        println!("{name} = {}", response.take(name).await?.view::<f32>()?);
    }
    client.close().await;
    Ok(())
}
