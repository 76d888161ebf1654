//! The installed library from C, CMake, Go and Swift, each in a folder outside the checkout.

use crate::support::*;
use serde_json::json;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

/// What the bindings' own tests are given.
struct World {
    folder: TempDir,
    honest: Server,
    open: Server,
    cheat: Server,
}

impl World {
    fn new() -> Self {
        let (folder, model) = (tempfile::tempdir().unwrap(), synthetic("tiny-q8_0"));
        write_key(&model, &folder.path().join("key"));
        write_vectors(&folder.path().join("vectors"));
        std::fs::copy(synthetic("blank-q8_0"), folder.path().join("blank.gguf")).unwrap();
        let cheat = Server::cheating(&model, &[]);
        cheat.cheat(&json!([{"weights": synthetic("tiny-q4_k_m")}]));
        Self {
            folder,
            honest: Server::traced(&model, &["--api-key", "secret"]),
            open: Server::traced(&model, &[]),
            cheat,
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn copy(&self, from: &str, to: &str) -> PathBuf {
        output_of(Command::new("cp").args(["-r", from]).arg(self.path(to)));
        self.path(to)
    }

    fn run(&self, mut command: Command, folder: &Path) -> String {
        let paths = [("KEY", "key"), ("VECTORS", "vectors"), ("BLANK", "blank.gguf")];
        command.current_dir(folder).envs(paths.map(|(name, file)| (format!("COMMITLLM_{name}"), self.path(file))));
        command.env("COMMITLLM_HONEST", &self.honest.url).env("COMMITLLM_CHEAT", &self.cheat.url);
        output_of(command.env("XDG_CONFIG_HOME", self.path("home")).env("XDG_DATA_HOME", self.path("home")))
    }

    /// The arguments of an example.
    fn example(&self, mut command: Command, folder: &Path) -> String {
        command.arg(self.path("key")).arg(&self.open.url);
        self.run(command, folder)
    }
}

#[test]
fn c_passes_the_vectors_and_valgrind_finds_nothing() {
    let (folder, library) = (scratch(), built("prefix/lib/libcommitllm.a"));
    let valgrind = |name: &str| {
        let mut command = Command::new("valgrind");
        command.args([
            "-q",
            "--error-exitcode=9",
            "--leak-check=full",
            "--errors-for-leak-kinds=definite,indirect",
            "--show-possibly-lost=no",
        ]);
        command.arg(compile(format!("tests/packages/{name}.c").as_ref(), &folder.path().join(name), &[&library]));
        command
    };
    assert_eq!(
        output_of(valgrind("vectors").args(write_vectors(&built("").join("vectors")))),
        "verified\nrejected\nverified\n"
    );
    let report =
        json_lines(valgrind("both-sides").arg(synthetic("blank-q8_0")).arg(folder.path().join("state"))).remove(0);
    assert!(report["result"] == "verified" && report["verdict"]["level"] == "deep", "{report}");
}

#[test]
fn the_libraries_export_the_header_alone_and_link_beside_another_rust_library() {
    let header = std::fs::read_to_string("include/commitllm.h").unwrap();
    for (library, option) in [("libcommitllm.so", "-D"), ("libcommitllm.a", "-g")] {
        let symbols =
            output_of(Command::new("nm").args([option, "--defined-only", "-j"]).arg(built("prefix/lib").join(library)));
        let symbols: Vec<_> = symbols.lines().filter(|line| !line.is_empty() && !line.ends_with(':')).collect();
        assert!(
            symbols.contains(&"cl_verify")
                && symbols.iter().all(|name| name.starts_with("cl_") && header.contains(&format!("{name}("))),
            "{symbols:?}"
        );
    }
    let folder = scratch();
    let path = |name: &str| folder.path().join(name);
    let other = r#"#[unsafe(no_mangle)] pub extern "C" fn other() -> i32 { std::panic::catch_unwind(|| panic!("{}", 1)).is_err().into() }"#;
    let main = "#include <commitllm.h>\nint other(void);\nint main(void) { cl_bytes key; return !other() || cl_keygen(\"none\", &key) != CL_ERROR_FAILED; }";
    [("other.rs", other), ("main.c", main)].iter().for_each(|(name, text)| std::fs::write(path(name), text).unwrap());
    // With LTO, its copy of the standard library is not one that the linker can merge with another.
    output_of(Command::new("rustc").args(["--crate-type=staticlib", "-Clto", "other.rs"]).current_dir(folder.path()));
    let libraries = [built("prefix/lib/libcommitllm.a"), path("libother.a")];
    for order in [[0, 1], [1, 0]] {
        output_of(&mut Command::new(compile(
            &path("main.c"),
            &path("main"),
            &order.map(|index| libraries[index].as_path()),
        )));
    }
}

#[test]
fn the_c_example_audits_from_a_cmake_project() {
    let world = World::new();
    std::fs::write(world.path("audit.c"), examples("c-api", "c").concat()).unwrap();
    for (target, build) in [("commitllm::commitllm", "shared"), ("commitllm::static", "static")] {
        std::fs::write(
            world.path("CMakeLists.txt"),
            examples("c-api", "cmake").concat().replace("commitllm::commitllm", target),
        )
        .unwrap();
        let cmake = |arguments: &[&str]| {
            output_of(Command::new(built("venv/bin/cmake")).args(arguments).current_dir(world.path("")))
        };
        cmake(&["-B", build, &format!("-DCMAKE_PREFIX_PATH={}", built("prefix").display())]);
        cmake(&["--build", build]);
        assert!(
            world
                .example(Command::new(world.path(build).join("audit")), &world.path(""))
                .contains("\"verdict\":\"verified\"")
        );
    }
}

#[test]
fn the_proxys_example_runs_as_written() {
    let world = World::new();
    let proxy = Proxy::start(&world.path(""), &world.open.url, &["--key", "key", "--audit-rate", "1"]);
    let mut python = Command::new(built("sdks/bin/python"));
    python.arg("-c").arg(examples("clients", "python").concat().replace("http://127.0.0.1:8000", &proxy.url));
    assert!(output_of(python.env("OPENAI_API_KEY", "none").env("NO_PROXY", "*")).starts_with("verified"));
}

#[test]
fn go_passes_its_tests_and_its_example_audits() {
    let world = World::new();
    assert!(world.run(go(&["test", "-race", "-count=1", "."]), &world.copy("ffi-bindings/go", "go")).starts_with("ok"));

    let app = world.copy("ffi-bindings/go/example", "app");
    assert!(std::fs::read_to_string(app.join("main.go")).unwrap().contains(&examples("clients", "go").concat()));
    world.run(go(&["mod", "init", "app"]), &app);
    world.run(go(&["mod", "edit", "-require=commitllm@v0.1.0", "-replace=commitllm=../go"]), &app);
    assert!(world.example(go(&["run", "."]), &app).starts_with("verified\n"));
}

#[test]
fn swift_passes_its_tests_and_its_example_audits() {
    let world = World::new();
    let package = world.copy("ffi-bindings/swift", "commitllm");
    let printed = world.run(swift(&["test", "-Xswiftc", "-warnings-as-errors"]), &package);
    assert!(printed.contains("Executed 5 tests, with 0 failures"), "{printed}");

    let (app, [manifest, code]) = (world.path("app"), examples("clients", "swift").try_into().unwrap());
    std::fs::create_dir_all(app.join("Sources")).unwrap();
    let source = std::fs::read_to_string(package.join("Sources/Example/main.swift")).unwrap();
    assert!(source.contains(&code));
    std::fs::write(app.join("Sources/main.swift"), source).unwrap();
    std::fs::write(
        app.join("Package.swift"),
        manifest.replace("libcommitllm/ffi-bindings/swift", "commitllm").replace("\"swift\"", "\"commitllm\""),
    )
    .unwrap();
    assert!(world.example(swift(&["run", "app"]), &app).starts_with("verified\n"));
}
