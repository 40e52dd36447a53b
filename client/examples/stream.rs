//! Streams text from a language model, which is a decoupled model.
//!
//! Run it with `cargo run -p despina-client --example stream -- [URL] [MODEL] [PROMPT]`.

use std::io::Write;

use despina_client::{Client, Request, Tensor, ndarray::array};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let argument = |index, default: &str| std::env::args().nth(index).unwrap_or(default.to_owned());
    let client = Client::connect(&argument(1, "127.0.0.1:8001")).await?;
    let request = Request::new(argument(2, "SmolLM2-135M-Instruct"))
        .input("text_input", Tensor::from_strings([argument(3, "Monday, Tuesday,")])?)
        .input("stream", array![true])
        .parameter("temperature", 0);
    let mut responses = client.stream(request).await?;
    while let Some(mut response) = responses.next().await? {
        if response.has("text_output") {
            print!("{}", response.take("text_output").await?.strings()?.concat());
            std::io::stdout().flush()?;
        }
        if response.is_final {
            println!();
        }
    }
    client.close().await;
    Ok(())
}
