import CCommitLLM
import Foundation

/// Checks the responses of one model. It has the single steps of an audit; a ``Client`` takes them all.
public struct Verifier: Sendable {
  let handle: Handle

  /// Makes keys for a GGUF file in one pass over its weights. A provider who learns a key can forge
  /// openings for it, so give each install of an app its own.
  public static func makeKeys(model: URL, count: Int = 1) throws -> [Data] {
    var made = [cl_bytes](repeating: cl_bytes(), count: Int(CL_MAX_KEYS))
    defer { for index in made.indices { cl_bytes_free(&made[index]) } }
    try CommitLLM.check(cl_keygen_many(model.path, count, &made))
    return made.prefix(count).map(Data.init(copying:))
  }

  public init(key: Data, policy: Policy = Policy()) throws {
    handle = try Handle(free: cl_verifier_free) { made in
      try policy.lend { policy in key.lend { cl_verifier_from_key($0, $1, policy, &made) } }
    }!
  }

  /// A verifier that uses the weights, and needs no secret.
  public init(model: URL, policy: Policy = Policy()) throws {
    handle = try Handle(free: cl_verifier_free) { made in
      try policy.lend { cl_verifier_from_model(model.path, $0, &made) }
    }!
  }

  /// Completes an OpenAI-style body with a nonce and every setting that it leaves open. POST the result.
  public func prepare(_ body: Data, route: Route = .chat) throws -> Data {
    try Data { request in
      handle.use { verifier in body.lend { cl_prepare(verifier, route.rawValue, $0, $1, &request) } }
    }
  }

  private func with(
    _ exchange: Exchange, _ call: (OpaquePointer, UnsafePointer<cl_exchange>) -> cl_status
  ) -> cl_status {
    handle.use { verifier in exchange.lend { call(verifier, $0) } }
  }

  private func judge(
    _ exchange: Exchange,
    _ call: (OpaquePointer, UnsafePointer<cl_exchange>, inout cl_verdict) -> cl_status
  ) throws -> Verdict {
    let json = try Data { json in
      var found = cl_verdict()
      defer { json = found.json }
      return with(exchange) { call($0, $1, &found) }
    }
    var verdict = try JSONDecoder().decode(Verdict.self, from: json)
    verdict.json = json
    return verdict
  }

  /// Holds a response to its receipt alone. At best that gives `unaudited`.
  public func check(_ exchange: Exchange) throws -> Verdict {
    try judge(exchange) { cl_check($0, $1, &$2) }
  }

  /// Draws the body to POST to `/v1/commitllm/open`. Only a deep audit takes positions.
  public func challenge(
    _ exchange: Exchange, level: Level = .routine, positions: Range<UInt32> = 0..<UInt32.max
  ) throws -> Data {
    try Data { challenge in
      with(exchange) {
        cl_challenge($0, $1, level.rawValue, positions.lowerBound, positions.upperBound, &challenge)
      }
    }
  }

  /// The most bytes that the opening for a challenge can have, within a few percent of its size.
  public func openingSize(_ exchange: Exchange, challenge: Data) throws -> UInt64 {
    var size: UInt64 = 0
    try CommitLLM.check(
      challenge.lend { bytes, count in with(exchange) { cl_opening_size($0, $1, bytes, count, &size) } })
    return size
  }

  /// Checks a response and the opening that a challenge asked for. If none came, pass an empty one.
  public func verify(_ exchange: Exchange, challenge: Data, opening: Data) throws -> Verdict {
    try challenge.lend { challenge, challengeSize in
      try opening.lend { opening, size in
        try judge(exchange) { cl_verify($0, $1, challenge, challengeSize, opening, size, &$2) }
      }
    }
  }
}
