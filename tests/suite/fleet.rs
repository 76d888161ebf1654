//! Audits from other processes: two replicas behind nginx, with SeaweedFS as their archive.

use crate::support::*;
use commitllm::spec::Route;
use commitllm::wire::{Exchange, Level};
use serde_json::{Value, json};
use std::path::Path;
use std::process::Command;

fn body(token: u32, prompt: usize) -> Value {
    json!({"prompt": vec![token; prompt], "max_tokens": 3})
}

#[test]
fn a_ring_is_opened_by_another_process_after_its_server_has_gone() {
    let (model, mut server) =
        (synthetic("tiny-q8_0"), Server::traced(&synthetic("tiny-q8_0"), &["--commitllm-ring", "4"]));
    let (verifier, state) = (verifier(&model), server.folder.path().join("state"));
    let exchange = server.ask(&verifier, &body(500, 70));
    server.kill();
    let node = Daemon::listening(commitllm(&["serve-audits", "--ring"]).arg(&state));
    Remote::at(node.url()).assert_verifies(&verifier, &exchange, Level::EVERYTHING);

    std::fs::write(state.join("keys"), "\u{feff}# ours\r\none\r\n\r\ntwo \r\n").unwrap();
    let guarded = Daemon::listening(
        commitllm(&["serve-audits", "--ring"]).arg(&state).arg("--api-key-file").arg(state.join("keys")),
    );
    let challenge = verifier.challenge(&exchange, Level::Routine).unwrap().1;
    let status =
        |key: &str| agent().post(guarded.url() + OPEN).header("authorization", key).send(&challenge).unwrap().status();
    assert_eq!(["Bearer two", "Bearer three", "Bearer ", "Bearer # ours"].map(status), [200, 401, 401, 401]);
}

struct Store {
    /// Of the master, the volume server, the filer and S3, and then of their RPC.
    ports: [u16; 8],
    folder: tempfile::TempDir,
}

impl Store {
    fn start(&self) -> Daemon {
        let names = ["master.port", "volume.port", "filer.port", "s3.port"];
        let names = names.map(String::from).into_iter().chain(names.map(|name| format!("{name}.grpc")));
        let mut command = Command::new(built("tools/bin/weed"));
        command.args([
            "server",
            "-s3",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-dir=.",
            "-master.volumeSizeLimitMB=64",
            "-volume.max=30",
        ]);
        command.args([
            "-master.telemetry=false",
            "-s3.port.iceberg=0",
            "-volume.minFreeSpace=0",
            "-master.raftHashicorp",
            "-s3.config=s3.json",
        ]);
        let signed = json!({"name": "test", "credentials": [{"accessKey": "test", "secretKey": "test"}], "actions": ["Read", "Write", "List"]});
        let identities = json!({"identities": [signed, {"name": "anonymous", "actions": ["Admin"]}]});
        std::fs::write(self.folder.path().join("s3.json"), identities.to_string()).unwrap();
        command.args(names.zip(self.ports).map(|(name, port)| format!("-{name}={port}")));
        let daemon = Daemon::start(command.current_dir(self.folder.path()), "Start Seaweed S3 API Server");
        let put = |path: &str| {
            agent()
                .put(format!("{}/{path}", self.url()))
                .send("")
                .is_ok_and(|response| response.status().as_u16() < 500)
        };
        eventually(|| put("traces") && self.put("ready"));
        daemon
    }

    fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.ports[3])
    }

    fn put(&self, path: &str) -> bool {
        agent()
            .put(format!("{}/traces/fleet/{path}", self.url()))
            .send(vec![1; 9000])
            .is_ok_and(|response| response.status() == 200)
    }

    fn list(&self) -> String {
        agent().get(format!("{}/traces?list-type=2", self.url())).call().unwrap().body_mut().read_to_string().unwrap()
    }

    /// With credentials of its own, it looks for no others.
    fn command(&self, subcommand: &str, ring: &Path) -> Command {
        let mut command = commitllm(&[subcommand, "--bucket", "s3://traces/fleet", "--ring"]);
        command.arg(ring).env("AWS_ENDPOINT", self.url()).env("AWS_ALLOW_HTTP", "true");
        command.env("AWS_ACCESS_KEY_ID", "test").env("AWS_SECRET_ACCESS_KEY", "test");
        command
    }
}

#[test]
fn any_node_answers_for_any_replica_and_a_store_that_goes_away_breaks_no_promise() {
    let (model, folder) = (synthetic("tiny-q8_0"), scratch());
    let (verifier, store) = (verifier(&model), Store { ports: [(); 8].map(|()| free_port()), folder: scratch() });
    let running = store.start();
    let states = ["a", "b"].map(|name| folder.path().join(name));
    let mut replicas = states.each_ref().map(|state| {
        std::fs::create_dir(state).unwrap();
        std::fs::copy("tests/samples/v1/signing.key", state.join("signing.key")).unwrap();
        let options = [
            "--commitllm",
            state.to_str().unwrap(),
            "--commitllm-ring",
            "4",
            "--commitllm-window",
            "259200",
            "--metrics",
        ];
        Server::start(Command::new(built("bin/llama-server")), &model, &options, false).unwrap()
    });
    let archivers = states.each_ref().map(|state| Daemon::start(&mut store.command("archive", state), "archiving"));
    let nodes = states
        .each_ref()
        .map(|state| Daemon::listening(store.command("serve-audits", state).arg("--model").arg(&model)));

    let mut config =
        examples("fleet", "nginx").remove(0).replace("listen 80", &format!("listen 127.0.0.1:{}", free_port()));
    for (index, host) in ["a", "b"].into_iter().enumerate() {
        config = config
            .replace(&format!("{host}:8080"), &replicas[index].url[7..])
            .replace(&format!("{host}:8090"), &nodes[index].url()[7..]);
    }
    let _nginx = Daemon::nginx(folder.path(), &config);
    let front = Remote::at(format!("http://{}", config.split_once("listen ").unwrap().1.split_once(';').unwrap().0));
    let try_ask = |body: &Value| {
        let request = verifier.prepare(Route::Completion, body.to_string().as_bytes()).unwrap();
        let (status, response) = front.post(path_of(Route::Completion), &request);
        assert!(status == 200 || status == 503);
        (status == 200).then(|| Exchange { route: Route::Completion, request, response, received_at: commitllm::now() })
    };
    let ask = |body: Value| {
        let mut exchange = None;
        eventually(|| (exchange = try_ask(&body), exchange.is_some()).1);
        // At once, whether or not the archive has it yet.
        front.assert_verifies(&verifier, exchange.as_ref().unwrap(), Level::Routine);
        exchange.unwrap()
    };

    // Both rings go round several times, far within the window.
    let mut exchanges = Vec::from_iter((0..24).map(|round| ask(body(500 + round / 4, 100 + 9 * round as usize))));
    exchanges.push(ask(merged(body(600, 5), json!({"n": 2, "top_k": 0, "top_p": 1, "min_p": 0}))));
    assert_eq!(
        replicas
            .each_ref()
            .map(|replica| replica.post(OPEN, &verifier.challenge(&exchanges[0], Level::Full).unwrap().1).0),
        [404; 2]
    );
    let is_all_archived =
        |replicas: &[Server]| replicas.iter().all(|replica| replica.metric("commitllm_open_receipts") == 0.0);
    eventually(|| is_all_archived(&replicas));

    drop(running);
    let meanwhile = Vec::from_iter((700..).map_while(|token| try_ask(&body(token, 100))));
    assert!(meanwhile.len() >= 4, "the rings take requests until they are full");
    meanwhile.iter().for_each(|exchange| _ = front.assert_verifies(&verifier, exchange, Level::Full));
    assert_eq!(front.post(OPEN, &verifier.challenge(&exchanges[0], Level::Full).unwrap().1).0, 503);

    // A client asks again until the store is back.
    let audit = &mut commitllm::client::Audit::new(&verifier, &exchanges[0], Level::Full, None).unwrap();
    let mut attempt = || {
        let (status, opening) = front.post(OPEN, &audit.attempt().body);
        audit
            .answer(
                &verifier,
                &exchanges[0],
                if status == 200 { Ok(&opening[..]) } else { Err(status.to_string()) },
                &quiet,
            )
            .unwrap()
    };
    assert!(attempt().is_none());
    let _running = store.start();
    eventually(|| attempt().inspect(assert_honest).is_some());
    exchanges.extend(meanwhile.into_iter().chain([ask(body(800, 100))]));
    eventually(|| is_all_archived(&replicas));
    assert!(archivers[0].log().contains("keeps its receipts") && archivers[0].log().contains("answers again"));

    // One replica is lost with its disk. The other's node answers for both.
    replicas[0].kill();
    drop(archivers);
    std::fs::remove_dir_all(&states[0]).unwrap();
    let other = Remote::at(nodes[1].url());
    for (index, exchange) in exchanges.iter().enumerate() {
        other.assert_verifies(&verifier, exchange, if index % 8 == 0 { Level::EVERYTHING } else { Level::Routine });
    }
    other.release(&exchanges[0]);
    assert_eq!(other.post(OPEN, &verifier.challenge(&exchanges[0], Level::Full).unwrap().1).0, 404);

    assert!(
        ["traces/3600/block", "traces/3600/ancient.receipt", "receipts/ancient"].iter().all(|path| store.put(path))
    );
    output_of(store.command("archive", &states[1]).arg("--once"));
    assert!(!store.list().contains("ancient") && !store.list().contains("/3600/block"));
    other.assert_verifies(&verifier, &exchanges[1], Level::Full);
}
