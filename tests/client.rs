//! Tests the client crate against the real server binary.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
    time::Duration,
};

use despina_client::{
    Client, DataType, ErrorKind, Exporter, Request, Route, Tensor,
    ndarray::{Array1, array},
};

/// An ONNX file for `(uint8[n] X) => (uint8[n] X)`, a graph with no nodes whose input is its
/// output. The server serves it under the name `pass`.
const IDENTITY_MODEL: &[u8] =
    b"\x08\x08\x3a\x27\x12\x01g\x5a\x10\x0a\x01X\x12\x0b\x0a\x09\x08\x02\x12\x05\x0a\x03\x12\x01n\
    \x62\x10\x0a\x01X\x12\x0b\x0a\x09\x08\x02\x12\x05\x0a\x03\x12\x01n\x42\x02\x10\x11";

/// A server process that serves `add_sub` and `pass`, and is killed when this is dropped.
struct Server {
    process: Child,
    url: String,
    _repository: tempfile::TempDir,
}

impl Server {
    fn start(flags: &[&str]) -> Self {
        let repository = tempfile::tempdir().unwrap();
        fs::create_dir_all(repository.path().join("pass/1")).unwrap();
        fs::write(repository.path().join("pass/1/model.onnx"), IDENTITY_MODEL).unwrap();
        fs::write(repository.path().join("pass/config.pbtxt"), "max_batch_size: 0").unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_despina"));
        command
            .args(["serve", "--model-repository=model_repository", "--model-repository"])
            .arg(repository.path());
        command.args(["--grpc-port=0", "--allow-http=false", "--allow-metrics=false"]);
        command.args([
            "--model-control-mode=explicit",
            "--load-model=add_sub",
            "--load-model=pass",
        ]);
        let mut process = command.args(flags).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines().map(Result::unwrap);
        // The server prints the port that it chose on a line that begins with "gRPC".
        let url =
            lines.find_map(|line| Some(format!("http://{}", line.strip_prefix("gRPC")?.trim())));
        Self { process, url: url.unwrap(), _repository: repository }
    }

    async fn client(&self) -> Client {
        Client::connect(&self.url).await.unwrap()
    }

    /// Returns how many of the server's memory mappings have `name` in their path.
    fn count_mappings(&self, name: &str) -> usize {
        fs::read_to_string(format!("/proc/{}/maps", self.process.id()))
            .unwrap()
            .matches(name)
            .count()
    }

    fn signal(&self, name: &str) {
        let command = format!("kill -{name} {}", self.process.id());
        assert!(Command::new("sh").args(["-c", &command]).status().unwrap().success());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Returns a request that has the model `pass` echo `count` bytes of this value.
fn pass(value: u8, count: usize) -> Request {
    Request::new("pass").input("X", Array1::from_elem(count, value))
}

#[tokio::test]
async fn health_metadata_and_model_control() {
    let server = Server::start(&[]);
    let client = server.client().await;
    assert!(client.is_live().await.unwrap());
    assert!(client.is_ready().await.unwrap());
    assert!(client.is_model_ready("add_sub", Some(1)).await.unwrap());
    assert!(!client.is_model_ready("add_sub", Some(2)).await.unwrap());
    let input = client.model_metadata("add_sub", None).await.unwrap().inputs.remove(0);
    assert_eq!((input.data_type, input.shape), (DataType::Fp32, vec![-1, 4]));

    client.unload("pass").await.unwrap();
    assert_eq!(client.infer(pass(1, 1)).await.unwrap_err().kind(), ErrorKind::NotFound);
    client.load("pass").await.unwrap();
    let ready = client.models().await.unwrap().into_iter().filter(|model| model.state == "READY");
    let names: Vec<_> = ready.map(|model| model.name).collect();
    assert_eq!(names, ["add_sub", "pass"]);

    client.clone().close().await;
    assert!(client.is_live().await.unwrap_err().to_string().contains("closed"));
    let other = server.client().await;
    drop(server);
    assert_eq!(other.is_live().await.unwrap_err().kind(), ErrorKind::Unavailable);
}

#[tokio::test]
async fn keys_deadlines_and_the_ends_of_streams() {
    let server = Server::start(&["--api-key=k"]);
    assert_eq!(
        server.client().await.infer(pass(1, 1)).await.unwrap_err().kind(),
        ErrorKind::Denied
    );
    let client = Client::builder(&server.url).api_key("k").connect().await.unwrap();

    let mut responses =
        client.stream(pass(1, 1).id("7").version(1).timeout(Duration::MAX)).await.unwrap();
    let only = responses.next().await.unwrap().unwrap();
    assert!(only.is_final);
    assert_eq!(only.id, "7");
    assert!(only.has("X"));
    assert!(only.parameters.is_empty());
    assert!(responses.next().await.unwrap().is_none());
    let mut failing = client.stream(Request::new("pass").input("X", array![1f32])).await.unwrap();
    assert_eq!(failing.next().await.unwrap_err().kind(), ErrorKind::Invalid);

    server.signal("STOP");
    let late = || pass(1, 1).timeout(Duration::from_millis(50));
    assert_eq!(client.infer(late()).await.unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(client.stream(late()).await.unwrap_err().kind(), ErrorKind::TimedOut);
}

#[tokio::test]
async fn a_region_is_unregistered_when_its_last_tensor_goes() {
    let server = Server::start(&[]);
    let client = server.client().await;
    let region = client.shared_region(8).await.unwrap();
    let name = region.name().to_owned();
    assert!(!fs::exists(format!("/dev/shm/{name}")).unwrap());
    let request = Request::new("pass").input("X", region.write(1, &array![5u8, 6].into()).unwrap());
    let mut response = client.infer(request.output_into("X", &region, 4..8)).await.unwrap();
    let output = response.take("X").await.unwrap();
    let whole = region.tensor(0, DataType::Uint8, &[8]).unwrap();
    assert_eq!(whole.to_bytes().unwrap(), [0, 5, 6, 0, 5, 6, 0, 0][..]);
    assert!(region.write(7, &output).is_err());

    drop((region, whole));
    client.infer(Request::new("pass").input("X", output)).await.unwrap();
    client.close().await;
    assert_eq!(server.count_mappings(&name), 0);
}

#[tokio::test]
async fn a_mapped_tensor_is_borrowed_stays_as_it_is_and_gives_its_memory_back() {
    let server = Server::start(&["--max-reference-bytes=3000"]);
    let client = server.client().await;
    let take = async |value: u8| {
        let mut response = client.infer(pass(value, 1000).outputs_by_reference(0)).await.unwrap();
        response.reference("X").unwrap().take().await.unwrap()
    };
    let mut addresses = Vec::new();
    for value in 0..10 {
        let (tensor, route) = take(value).await;
        let view = tensor.view::<u8>().unwrap();
        assert_eq!((route, view.is_view(), view[999]), (Route::Mapping, true, value));
        addresses.push(view.as_ptr());
    }
    addresses.dedup();
    assert!(addresses.len() <= 2, "released memory was not reused");

    // These tensors exceed the budget, so the server has to give up segments that we still read.
    let mut held = Vec::new();
    for value in 0..10 {
        let (tensor, _) = take(value).await;
        held.push(tensor);
    }
    for (value, tensor) in (0..).zip(&held) {
        assert_eq!(tensor.to_bytes().unwrap(), vec![value; 1000]);
    }
    assert!(server.count_mappings("despina-tensor") <= 3);
}

#[tokio::test]
async fn a_reference_passes_between_servers_and_a_dropped_one_is_released() {
    let first = Server::start(&[]);
    let second = Server::start(&["--allow-reference-from=127.0.0.0/8"]);
    let first_client = first.client().await;
    let second_client = second.client().await;
    let offer = async || {
        first_client
            .infer(pass(3, 600_000).outputs_by_reference(0))
            .await
            .unwrap()
            .reference("X")
            .unwrap()
    };
    assert_eq!(offer().await.fetch().await.unwrap().to_bytes().unwrap(), vec![3; 600_000]);
    let mut response = second_client
        .infer(Request::new("pass").input_reference("X", offer().await))
        .await
        .unwrap();
    assert_eq!(response.take("X").await.unwrap().to_bytes().unwrap(), vec![3; 600_000]);

    for _ in 0..5 {
        drop(offer().await);
        // Nothing else tells when the release has arrived.
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    assert!(first.count_mappings("despina-tensor") <= 3, "dropped tensors were kept");
}

#[tokio::test]
async fn a_stopping_server_waits_for_its_references_to_be_taken() {
    let mut server = Server::start(&[]);
    let client = server.client().await;
    let reference =
        client.infer(pass(9, 4).outputs_by_reference(0)).await.unwrap().reference("X").unwrap();
    server.signal("TERM");
    while client.is_ready().await.unwrap() {}
    assert_eq!(reference.fetch().await.unwrap().to_bytes().unwrap(), [9; 4][..]);
    drop(client);
    let exit = tokio::task::spawn_blocking(move || server.process.wait().unwrap());
    assert!(exit.await.unwrap().success());
}

#[tokio::test]
async fn a_tensor_over_two_gibibytes_goes_in_by_mapping_and_out_by_stream() {
    const SIZE: usize = (2 << 30) + 5;
    let server = Server::start(&["--allow-reference-from=127.0.0.1"]);
    let client = server.client().await;
    let exporter = Exporter::bind(([127, 0, 0, 1], 0).into()).await.unwrap();
    let mut bytes = vec![0; SIZE];
    for index in (0..SIZE).step_by(100_003).chain([SIZE - 1]) {
        bytes[index] = index as u8 | 1;
    }
    let tensor = Tensor::from_bytes(DataType::Uint8, &[SIZE], bytes).unwrap();
    let in_band = client.infer(Request::new("pass").input("X", tensor.clone())).await;
    assert!(in_band.unwrap_err().to_string().contains("use a region or a reference"));

    let request = Request::new("pass").input_reference("X", exporter.offer(&tensor).unwrap());
    let mut response = client.infer(request.outputs_by_reference(0)).await.unwrap();
    drop(exporter);
    let output = response.reference("X").unwrap().fetch().await.unwrap();
    assert!(output.to_bytes().unwrap() == tensor.to_bytes().unwrap());
}
