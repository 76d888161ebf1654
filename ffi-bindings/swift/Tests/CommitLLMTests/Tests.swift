import CommitLLM
import CommitLLMProvider
import Foundation
import XCTest

/// Something that `make test` sets up: tests/suite/bindings.rs says what.
func given(_ name: String) throws -> String {
  try XCTUnwrap(ProcessInfo.processInfo.environment["COMMITLLM_" + name], "run these through `make test`")
}

func scratch() -> URL {
  FileManager.default.temporaryDirectory.appendingPathComponent(UUID().uuidString)
}

final class VerifierTests: XCTestCase {
  func testFrozenVectorsGiveRustsVerdicts() throws {
    let names = try FileManager.default.contentsOfDirectory(atPath: given("VECTORS"))
    XCTAssertGreaterThanOrEqual(names.count, 3)
    for name in names {
      let read = { try Data(contentsOf: URL(fileURLWithPath: "\(given("VECTORS"))/\(name)/\($0 as String)")) }
      var policy = Policy()
      policy.allowProfile = "ggml-cuda"
      let verifier = try Verifier(key: read("key"), policy: policy)
      let time = try Date(timeIntervalSince1970: Double(String(decoding: read("received_at"), as: UTF8.self))!)
      let exchange = try Exchange(route: .chat, request: read("request"), response: read("response"), receivedAt: time)
      let (challenge, opening) = try (read("challenge"), read("opening"))
      XCTAssertEqual(try verifier.verify(exchange, challenge: challenge, opening: opening).json, try read("verdict"))
      XCTAssertEqual(try verifier.verify(exchange, challenge: challenge, opening: Data()).code, "no_opening")
      XCTAssertGreaterThanOrEqual(try verifier.openingSize(exchange, challenge: challenge), UInt64(opening.count))
    }
    XCTAssertThrowsError(try Verifier(key: Data("GGUF".utf8))) {
      XCTAssertEqual("\($0)", "expected a verifier key, but this is a GGUF model")
    }
  }

  /// Every activation of the model is zero.
  func testCommitAndOpen() throws {
    let model = try URL(fileURLWithPath: given("BLANK"))
    let verifiers = try Verifier.makeKeys(model: model, count: 2).map { try Verifier(key: $0) }
    let provider = try Provider(model: model, directory: scratch(), ringBytes: 4 << 20)
    let body = try verifiers[0].prepare(Data(#"{"prompt": [5, 6, 7], "max_tokens": 1}"#.utf8), route: .completion)
    let request = try XCTUnwrap(provider.accept(body, route: .completion))
    try request.start(sequence: 0)
    let rows = request.prompt.enumerated().map { Row(sequence: 0, position: UInt32($0), token: $1) }
    try provider.pass(rows: rows) { batch in
      let names = (0..<5).flatMap { layer in
        ["attn_q", "attn_output", "ffn_gate", "ffn_down"].map { "blk.\(layer).\($0)" }
      }
      for name in names + ["output"] {
        let matmul = try provider.matmul(named: name + ".weight")
        try batch?.record(matmul, rows: rows, input: Data(count: 3 * 34 * (name.hasSuffix("down") ? 16 : 8)))
        if matmul.wantsResidual {
          try batch?.record(layer: matmul.layer, rows: rows, residual: .init(repeating: 0, count: 3 * 256))
        }
      }
      let zeros = [UInt16](repeating: 0, count: 3 * 128)
      for layer in 0..<UInt32(5) { try batch?.record(layer: layer, rows: rows, keys: zeros, values: zeros) }
    }
    XCTAssertTrue(try request.sample(logits: .init(repeating: 0, count: 32000)).isDone)
    let exchange = try Exchange(route: .completion, request: body, response: request.commit().rest)
    for verifier in verifiers {
      var opening = Data()
      let challenge = try verifier.challenge(exchange, level: .deep)
      try provider.open(challenge) { opening += $0 }
      XCTAssertEqual(try verifier.verify(exchange, challenge: challenge, opening: opening).outcome, .verified)
    }
  }
}

final class ClientTests: XCTestCase {
  let headers = ["Authorization": "Bearer secret"]

  func client(_ change: (inout Client.Settings) -> Void = { _ in }) throws -> Client {
    var settings = Client.Settings()
    (settings.directory, settings.auditRate) = (scratch(), 1)
    change(&settings)
    return try Client(
      verifiers: ["": Verifier(key: Data(contentsOf: URL(fileURLWithPath: given("KEY"))))], settings: settings)
  }

  func url(_ server: String) throws -> URL { try URL(string: given(server) + "/v1/chat/completions")! }

  func body(_ settings: String = "") -> Data {
    Data(#"{"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": true, "max_tokens": 5\#(settings)}"#.utf8)
  }

  func result(_ client: Client, _ server: String) async throws -> Report {
    do {
      return try await client.send(body(), to: url(server), headers: headers).report
    } catch let error as CallError {
      return error.report
    }
  }

  func testAnHonestProviderIsVerifiedAndItsTextComesFirst() async throws {
    var kinds: [String] = []
    for try await event in try client().stream(body(#", "stream": true"#), to: url("HONEST"), headers: headers) {
      switch event {
      case .provisional: kinds.append("text")
      case .end(let reply): kinds.append(reply.report.result.rawValue)
      }
    }
    XCTAssertEqual([kinds.first, kinds.last], ["text", "verified"])
    let results = try await [
      result(client { $0.auditRate = 0 }, "HONEST"), result(client { $0.byteBudget = 1000 }, "HONEST"),
    ]
    XCTAssertEqual(results.map(\.result), [.unaudited, .unsupported])
  }

  func testACheatIsRefusedUntilItIsCleared() async throws {
    let client = try client()
    var reports = try await [result(client, "CHEAT"), result(client, "CHEAT"), result(client, "HONEST")]
    try client.clear(url("CHEAT"))
    try await reports.append(result(client, "CHEAT"))
    XCTAssertEqual(reports.map(\.result), [.rejected, .refused, .verified, .rejected])
    XCTAssertTrue(FileManager.default.fileExists(atPath: try XCTUnwrap(reports[0].bundle)))
  }

  func testLeavingAccusesNobody() async throws {
    let client = try client()
    for try await _ in try client.stream(
      body(#", "stream": true, "max_tokens": 4000"#), to: url("HONEST"), headers: headers)
    {
      break
    }
    let report = try await result(client, "HONEST")
    XCTAssertEqual(report.result, .verified)
  }
}
