//! The client crate against the real binary.

use std::{
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
};

use despina_client::Client;

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[tokio::test]
async fn health_checks_tell_a_loaded_model_from_the_rest() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_despina"));
    command.args(["serve", "--model-repository=model_repository", "--grpc-port=0"]);
    command.args(["--allow-http=false", "--allow-metrics=false"]);
    command.args(["--model-control-mode=explicit", "--load-model=add_sub"]);
    let mut server = Server(command.stdout(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(server.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    let url = lines
        .find_map(|line| Some(format!("http://{}", line.strip_prefix("gRPC")?.trim())))
        .unwrap();

    let client = Client::connect(&url).await.unwrap();
    assert!(client.is_live().await.unwrap() && client.is_ready().await.unwrap());
    assert!(client.is_model_ready("add_sub", Some(1)).await.unwrap());
    assert!(!client.is_model_ready("add_sub", Some(2)).await.unwrap());
    assert!(!client.is_model_ready("all-MiniLM-L6-v2", None).await.unwrap());

    drop(server);
    assert!(client.is_live().await.is_err());
}
