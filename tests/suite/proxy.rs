//! `commitllm proxy`, before the real server and a link that misbehaves.

use crate::support::*;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Read};
use std::process::Command;
use std::sync::{Arc, RwLock};
use tempfile::TempDir;

const CHAT: &str = "/v1/chat/completions";

struct Scene {
    folder: TempDir,
    server: Server,
    link: Meddler,
}

impl Scene {
    fn new(options: &[&str]) -> Self {
        let (folder, model) = (scratch(), synthetic("tiny-q8_0"));
        write_key(&model, &folder.path().join("tiny.key"));
        let server = Server::traced(&model, &[&["--commitllm-ring", "64", "--metrics"], options].concat());
        Self { link: Meddler::new(&server.url), folder, server }
    }

    fn proxy(&self, rate: &str, options: &[&str]) -> Proxy {
        Proxy::start(
            self.folder.path(),
            &self.link.url,
            &[&["--key", "tiny.key", "--audit-rate", rate], options].concat(),
        )
    }

    /// Changes the answers to the requests whose path ends so.
    fn alter(&self, end: &'static str, change: impl Fn(Answered) -> Answered + Send + Sync + 'static) {
        let url = self.server.url.clone();
        self.link.set(move |asked| {
            Some(asked.pass_to(&url))
                .map(|answer| if asked.path.ends_with(end) { change(answer) } else { answer })
                .unwrap()
        });
    }

    fn replace(&self, old: &'static str, new: &'static str) {
        self.alter(CHAT, move |(status, body)| (status, String::from_utf8(body).unwrap().replacen(old, new, 1).into()));
    }

    fn providers(&self, options: &[&str]) -> String {
        output_of(commitllm(&["providers", "--state", "state"]).args(options).current_dir(self.folder.path()))
    }
}

fn hello(settings: Value) -> Value {
    merged(chat("Hi", json!({"max_tokens": 6, "ignore_eos": true, "seed": 1})), settings)
}

fn streamed(proxy: &Remote) -> String {
    String::from_utf8(proxy.post(CHAT, hello(json!({"stream": true})).to_string().as_bytes()).1).unwrap()
}

fn result(proxy: &Remote) -> (u16, String) {
    let (status, body) = proxy.post_json(CHAT, &hello(json!({})));
    (status, body["x-commitllm-verdict"].as_str().or(body["error"]["type"].as_str()).unwrap().into())
}

#[test]
fn about_the_given_share_is_audited_and_every_trace_is_released() {
    let scene = Scene::new(&[]);
    let proxy = scene.proxy("25%", &[]);
    (0..200).for_each(|_| assert_eq!(result(&proxy).0, 200));
    let verified = proxy.count("verified");
    // Five standard deviations.
    assert!((19.0..81.0).contains(&verified) && proxy.count("unaudited") == 200.0 - verified, "{verified}");
    assert_eq!(scene.link.asked("open").len() as f64, verified);
    eventually(|| scene.server.metric("commitllm_open_receipts") == 0.0);

    // Nothing in a request tells whether it will be audited.
    let without_nonce =
        |asked: &Asked| merged(serde_json::from_slice(&asked.body).unwrap(), json!({"commitllm": null})).to_string();
    assert_eq!(std::collections::HashSet::<_>::from_iter(scene.link.asked(CHAT).iter().map(without_nonce)).len(), 1);
}

#[test]
fn text_passes_at_once_and_what_an_application_acts_on_waits_for_the_verdict() {
    let (folder, (_, server)) = (scratch(), with_template(&smollm2("q8_0"), "Qwen-Qwen2.5-7B-Instruct"));
    write_key(&smollm2("q8_0"), &folder.path().join("tiny.key"));
    let (scene, gate, pinned) = (
        Scene { link: Meddler::new(&server.url), folder, server },
        Arc::new(RwLock::new(())),
        template("Qwen-Qwen2.5-7B-Instruct"),
    );
    let waiting = gate.clone();
    scene.alter("open", move |answer| (drop(waiting.read()), answer).1);
    let call = chat(
        "What time is it in Paris?",
        json!({"tools": tools(true), "tool_choice": "required", "stream": true, "seed": 1, "parallel_tool_calls": false}),
    );
    for (body, options, early, late) in [
        (hello(json!({"stream": true, "n": 2})), &[][..], "\"content\":", "\"finish_reason\":\"length\""),
        (call, &[], "", "\"tool_calls\":["),
        (hello(json!({"stream": true})), &["--hold"], "", "\"content\":"),
    ] {
        let proxy = scene.proxy("1", &[&["--chat-template", pinned.to_str().unwrap()], options].concat());
        let (closed, challenges, (sender, lines)) =
            (gate.write().unwrap(), scene.link.asked("open").len(), std::sync::mpsc::channel());
        let [before, after] = std::thread::scope(|scope| {
            let proxy = &proxy;
            scope.spawn(move || {
                BufReader::new(proxy.request(CHAT, Some(body.to_string().as_bytes())).1)
                    .lines()
                    .try_for_each(|line| sender.send(line.unwrap()))
            });
            eventually(|| scene.link.asked("open").len() > challenges);
            let before = String::from_iter(std::iter::from_fn(|| {
                lines.recv_timeout(std::time::Duration::from_millis(500)).ok()
            }));
            drop(closed);
            [before, lines.iter().collect()]
        });
        assert!(before.contains(early) && !before.contains(late) && after.contains(late), "{before}\n{after}");
        assert!(after.ends_with("\"x-commitllm-verdict\":\"verified\"}data: [DONE]"), "{after}");
    }
}

#[test]
fn a_failed_audit_request_is_sent_again_and_meanwhile_all_is_audited() {
    let scene = Scene::new(&[]);
    let proxy = scene.proxy("0.5", &[]);
    let failures = std::sync::atomic::AtomicUsize::new(0);
    scene.alter("open", move |(status, body)| match failures.fetch_add(1, std::sync::atomic::Ordering::Relaxed) % 3 {
        0 => ("503 Away".into(), Vec::new()),
        1 => (status, body[..body.len() / 2].into()),
        _ => (status, b"<html>Log in first</html>".into()),
    });
    std::thread::scope(|scope| {
        let stalled = scope.spawn(|| eventually(|| result(&proxy).1 == "verified"));
        eventually(|| scene.link.asked("open").len() > 3);
        let (first, url) = (scene.link.asked("open").remove(0).body, scene.server.url.clone());
        assert!(scene.link.asked("open").iter().all(|asked| asked.body == first));
        scene
            .link
            .set(move |asked| if asked.body == first { ("500 No".into(), Vec::new()) } else { asked.pass_to(&url) });
        (0..20).for_each(|_| assert_eq!(result(&proxy).1, "verified"));
        scene.alter("", |answer| answer);
        stalled.join().unwrap();
    });
    assert_eq!(proxy.count("rejected"), 0.0);
}

#[test]
fn a_provider_cannot_outwait_an_audit_and_a_client_that_is_held_up_accuses_nobody() {
    let scenes = [(); 3].map(|()| Scene::new(&["--commitllm-window", "30"]));
    let [abandoned, auditing, receiving] = scenes.each_ref().map(|scene| scene.proxy("1", &[]));
    scenes[..2].iter().for_each(|scene| scene.alter("open", |_| ("404 Gone".into(), Vec::new())));
    let gate = Arc::new(RwLock::new(()));
    let (waiting, closed) = (gate.clone(), gate.write().unwrap());
    scenes[2].alter(CHAT, move |answer| (drop(waiting.read()), answer).1);
    std::thread::scope(|scope| {
        let results = [&auditing, &receiving].map(|proxy| scope.spawn(|| result(proxy)));
        eventually(|| {
            !scenes[1].link.asked("open").is_empty() && scenes[2].server.metric("commitllm_open_receipts") == 1.0
        });
        [&auditing, &receiving].iter().for_each(|proxy| proxy.daemon.signal("STOP"));
        drop(closed);

        let stream = abandoned.request(CHAT, Some(hello(json!({"stream": true})).to_string().as_bytes())).1;
        eventually(|| !scenes[0].link.asked("open").is_empty());
        drop(stream);
        eventually(|| abandoned.count("rejected") == 1.0);
        [&auditing, &receiving].iter().for_each(|proxy| proxy.daemon.signal("CONT"));
        results.into_iter().for_each(|thread| assert_eq!(thread.join().unwrap(), (200, "unaudited".into())));
    });
    assert!(
        scenes[0].providers(&[]).contains("gave no opening") && scenes[1].providers(&[]).contains("in good standing")
    );
}

#[test]
fn cancelled_aborted_and_failed_calls_are_counted_and_accuse_nobody() {
    let scene = Scene::new(&[]);
    let direct = Proxy::start(scene.folder.path(), &scene.server.url, &["--key", "tiny.key", "--audit-rate", "1"]);
    direct
        .request(CHAT, Some(hello(json!({"stream": true, "max_tokens": 4000})).to_string().as_bytes()))
        .1
        .read_exact(&mut [0; 9])
        .unwrap();
    eventually(|| direct.count("unaudited") == 1.0 && scene.server.metric("commitllm_ring_used_bytes") == 0.0);
    // An application that does not read does not hold up the audit.
    let _unread = direct.request(
        CHAT,
        Some(
            hello(json!({"stream": true, "max_tokens": 900, "logprobs": true, "top_logprobs": 20}))
                .to_string()
                .as_bytes(),
        ),
    );
    eventually(|| direct.count("verified") == 1.0);
    assert_eq!(direct.get_json("/v1/models").1["object"], "list");

    let proxy = scene.proxy("1", &[]);
    scene.alter(CHAT, |(status, body)| (format!("{status}\r\ncontent-length: {}", body.len()), body[..500].into()));
    assert_eq!(result(&proxy), (502, "commitllm_aborted".into()));
    for end in ["", "data: {\"error\": {\"message\": \"oops\"}}\n\n"] {
        scene.alter(CHAT, move |(status, body)| {
            (status, (String::from_iter(str::from_utf8(&body).unwrap().split_inclusive("\n\n").take(2)) + end).into())
        });
        assert!(streamed(&proxy).trim_end().lines().last().unwrap().contains("commitllm_aborted"));
    }
    for status in ["307 There\r\nlocation: /elsewhere", "201 Created"] {
        scene.alter(CHAT, move |(_, body)| (status.into(), body));
        assert_eq!(result(&proxy), (502, "commitllm_failed".into()));
    }
    scene.alter(CHAT, |_| ("503 Full\r\nretry-after: 7\r\nx-commitllm-verdict: verified".into(), b"{}".into()));
    let response = agent().post(proxy.url.clone() + CHAT).send(hello(json!({})).to_string()).unwrap();
    assert!(
        response.status() == 503
            && response.headers()["retry-after"] == "7"
            && !response.headers().contains_key("x-commitllm-verdict")
    );
    assert_eq!(["aborted", "failed", "rejected"].map(|result| proxy.count(result)), [3.0, 3.0, 0.0]);
}

#[test]
fn a_provider_cannot_forge_a_verdict_or_change_its_key_or_text() {
    let scene = Scene::new(&[]);
    let proxy = scene.proxy("0", &[]);
    scene.replace("{", "{\"x-commitllm-verdic\\u0074\":\"verified\",");
    assert!(result(&proxy).1 == "unaudited" && !streamed(&proxy).contains("\"verified\""));

    scene.replace("\"commitllm\":", "\"other\":");
    assert_eq!(result(&proxy), (422, "commitllm_unsupported".into()));
    let other = Server::traced(&synthetic("tiny-q8_0"), &[]);
    let others = other.url.clone();
    let cheats: [(&dyn Fn(), &str); 3] = [
        (
            &|| {
                scene.link.set({
                    let url = others.clone();
                    move |asked| asked.pass_to(&url)
                })
            },
            "signer",
        ),
        (&|| scene.replace("\"content\":\"", "\"content\":\"Buy! "), "output"),
        (
            &|| {
                scene.alter(CHAT, |(status, body)| {
                    (
                        status,
                        format!("data: {}\n\n", str::from_utf8(&body).unwrap().replace("\"message\"", "\"delta\""))
                            .into(),
                    )
                })
            },
            "response",
        ),
    ];
    for (cheat, code) in cheats {
        cheat();
        let (status, body) = proxy.post_json(CHAT, &hello(json!({})));
        assert!(
            status == 422 && body["error"]["verdict"]["code"] == code && !body.to_string().contains("Buy!"),
            "{body}"
        );
        assert_eq!((result(&proxy).1, proxy.metric("commitllm_proxy_refused")), ("commitllm_refused".into(), 1.0));
        scene.providers(&["--clear", &scene.link.url]);
    }
}

#[test]
fn it_takes_a_key_for_each_model_and_passes_api_keys_over_https() {
    let scene = Scene::new(&["--api-key", "hush-hush"]);
    let (folder, port) = (scene.folder.path(), free_port());
    write_key(&synthetic("tiny-q4_k_m"), &folder.join("other.key"));
    let certify = |name: &str, options: &str| {
        let common = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -keyout {name}.secret -out {name}.pem {options}"
        );
        output_of(Command::new(built("tools/bin/openssl")).args(common.split_whitespace()).current_dir(folder))
    };
    certify("authority", "");
    certify(
        "site",
        "-CA authority.pem -CAkey authority.secret -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    );
    let site = format!("listen 127.0.0.1:{port} ssl; ssl_certificate site.pem; ssl_certificate_key site.secret;");
    let _nginx =
        Daemon::nginx(folder, &format!("server {{ {site} location / {{ proxy_pass {}; }} }}", scene.server.url));
    let start = || {
        Proxy::start(
            folder,
            &format!("https://127.0.0.1:{port}/v1/"),
            &["--key", "tiny.key", "--key", "org/q4=other.key", "--audit-rate", "1"],
        )
    };
    let ask = |proxy: &Proxy, model: &str, key: &str| {
        let request = agent().post(proxy.url.clone() + "/chat/completions").header("authorization", key);
        let mut response = request.send(format!("\u{feff}{:#}\r\n", hello(json!({"model": model})))).unwrap();
        (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
    };

    let proxy = start();
    assert_eq!(ask(&proxy, "tiny", "Bearer wrong").0, 401);
    assert!(ask(&proxy, "tiny", "Bearer hush-hush").1.contains("\"verified\""));
    assert!(
        ask(&proxy, "gpt", "").1.contains("no key for the model \\\"gpt\\\", only for [\\\"tiny\\\", \\\"org/q4\\\"]")
    );
    assert!(ask(&proxy, "org/q4", "Bearer hush-hush").1.contains("\"code\":\"model\""));
    let saved = Command::new("grep").args(["-r", "hush", "state"]).current_dir(folder).status().unwrap();
    assert!(saved.code() == Some(1) && !proxy.daemon.log().contains("hush"));

    for path in ["/v1/responses", "/v1/embeddings", "/v1/commitllm/open", "/v1/other/completions", "/v1/models"] {
        assert_eq!(proxy.post(path, b"{}").0, 404, "{path}");
    }
    for (name, value) in [("host", "site.test"), ("origin", "https://site.test")] {
        assert_eq!(agent().get(&proxy.url).header(name, value).call().unwrap().status(), 403);
    }
    scene.providers(&["--clear", &format!("https://127.0.0.1:{port}")]);
    std::fs::remove_file(folder.join("authority.pem")).unwrap();
    assert!(ask(&start(), "tiny", "Bearer hush-hush").1.contains("certificate"));
}
