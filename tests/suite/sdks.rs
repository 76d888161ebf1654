//! The proxy as its users meet it: through OpenAI's own clients, and in a browser.

use crate::support::*;
use serde_json::{Value, json};
use std::path::Path;
use std::process::Command;

fn through(proxy: &Proxy, language: &str) -> Vec<Value> {
    let mut command = Command::new(if language == "py" { built("sdks/bin/python") } else { "node".into() });
    command
        .arg(format!("tests/sdks/client.{language}"))
        .env("NODE_PATH", built("sdks/node_modules"))
        .env("NO_PROXY", "*");
    json_lines(command.env("OPENAI_BASE_URL", proxy.url.clone() + "/v1").env("OPENAI_API_KEY", "secret"))
}

#[test]
fn openais_clients_get_verdicts_and_do_not_retry_a_rejection() {
    let (model, folder) = (smollm2("q8_0"), scratch());
    let server = Server::cheating(&model, &["--api-key", "secret"]);
    write_key(&model, &folder.path().join("key"));
    let start = |rate| Proxy::start(folder.path(), &server.url, &["--key", "key", "--audit-rate", rate]);
    let providers = |options: &[&str]| {
        json_lines(commitllm(&["providers", "--json", "--state", "state"]).args(options).current_dir(folder.path()))
            .remove(0)
    };
    for language in ["py", "cjs"] {
        server.cheat(&json!([]));
        for (rate, verdict) in [("1", "verified"), ("0", "unaudited")] {
            assert_eq!(
                through(&start(rate), language),
                vec![json!({"verdict": verdict, "text": "The capital of France is Paris."}); 2]
            );
        }

        server.cheat(&json!([{"weights": smollm2("q4_k_m")}]));
        let [rejected, refused] =
            ["rejected", "refused"].map(|kind| json!({"error": format!("commitllm_{kind}"), "verdict": "rejected"}));
        let proxy = start("1");
        assert_eq!(through(&proxy, language), [rejected, refused.clone()]);
        assert_eq!([proxy.count("rejected"), proxy.count("refused")], [1.0; 2]);
        assert_eq!(through(&start("0"), language), vec![refused; 2]);

        let bundle = providers(&[])["providers"][0]["refusal"]["bundle"].as_str().unwrap().to_owned();
        let third_party = commitllm(&["verify", &bundle, "--model"]).arg(&model).output().unwrap();
        assert!(
            third_party.status.code() == Some(1) && String::from_utf8(third_party.stdout).unwrap().contains("evidence")
        );
        assert_eq!(providers(&["--clear", &server.url])["providers"], json!([]));
    }
}

/// The page as Chromium holds it. A screenshot goes to `build/`.
fn browse(url: &str, screenshot: &str) -> String {
    let profile = scratch();
    let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update \
                 --disable-sync --no-proxy-server --window-size=1100,1500 --dump-dom";
    let mut command = Command::new("chromium");
    command.args(flags.split_whitespace()).arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
    command.args(
        (std::os::unix::fs::MetadataExt::uid(&profile.path().metadata().unwrap()) == 0).then_some("--no-sandbox"),
    );
    let paths = [("user-data-dir", profile.path()), ("screenshot", &built("").join(screenshot))];
    output_of(command.args(paths.map(|(name, path): (_, &Path)| format!("--{name}={}", path.display()))).arg(url))
}

#[test]
fn the_pages_show_where_an_audit_failed_and_model_text_stays_text() {
    let (model, folder) = (smollm2("q8_0"), scratch());
    let (server, key) = (Server::cheating(&model, &[]), write_key(&model, &folder.path().join("key")));
    let proxy = Proxy::start(folder.path(), &server.url, &["--key", "key", "--audit-rate", "1"]);
    assert!(browse(&proxy.url, "status-empty.png").contains("None yet."));

    let markup = "</pre><img src=x onerror=alert(1)><script>document.title=1</script>";
    let body = chat(&prose(100, 1), json!({"json_schema": {"const": markup}, "cache_prompt": false}));
    assert_eq!(proxy.post_json("/v1/chat/completions", &body).0, 200);
    server.cheat(&json!([{"scale": "blk.17.ffn_down.weight", "by": "1.5"}]));
    let error = proxy.post_json("/v1/chat/completions", &body).1["error"].clone();

    let file = folder.path().join("audit.html");
    let verify = |page: &Path| {
        commitllm(&["verify", error["bundle"].as_str().unwrap(), "--key"])
            .arg(&key)
            .arg("--html")
            .arg(page)
            .output()
            .unwrap()
            .status
            .code()
    };
    assert_eq!([verify(&file), verify(&file), verify(&key)], [Some(1), Some(1), Some(2)]);
    let place = format!("at position {}, in layer {}", error["verdict"]["position"], error["verdict"]["layer"]);
    let pages = [browse(&proxy.url, "status.png"), browse(&format!("file://{}", file.display()), "audit.png")];
    for page in &pages {
        assert!(
            page.contains("&lt;img src=x onerror=alert(1)&gt;") && !page.contains("<img") && !page.contains("<script"),
            "{page}"
        );
        assert!(
            page.contains(&place)
                && page.contains("class=\"fault\"")
                && page.matches("<rect class=\"replayed\"").count() >= 9
        );
    }
    assert!(["1 verified", "1 rejected", "This provider is refused."].iter().all(|text| pages[0].contains(text)));
    let earlier = browse(&format!("{}/audits/1", proxy.url), "status-verified.png");
    assert!(earlier.contains(">Verified</b>") && !earlier.contains("class=\"fault\""));
}
