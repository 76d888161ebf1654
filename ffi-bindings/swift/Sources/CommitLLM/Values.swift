import CCommitLLM
import Foundation

/// An API that gives receipts.
public enum Route: UInt32, Sendable {
  case chat = 1
  case completion
}

/// How much an audit opens.
public enum Level: UInt32, Sendable {
  case routine = 1
  case full, deep
}

/// What a check or an audit found.
public struct Verdict: Decodable, Equatable, Sendable {
  /// Only `verified` says anything about the weights.
  public enum Outcome: String, Decodable, Sendable {
    case verified, unaudited, rejected, unsupported
  }

  public let outcome: Outcome
  public let code: String
  public let message: String
  /// The reply as it was received. Only the outcome says whether to believe it.
  public let text: String
  public let position: Int?
  public let layer: Int?
  /// Whether the provider signed the opening that failed.
  public let evidence: Bool
  public let signer: String?
  /// From a ``Verifier``, all of it, as `commitllm verify --json` prints it.
  public internal(set) var json = Data()

  enum CodingKeys: String, CodingKey {
    case outcome = "verdict"
    case code, message, text, position, layer, evidence, signer
  }
}

/// What a client demands of a provider, beyond a right answer.
public struct Policy: Sendable {
  /// The 32 bytes of the only signing key to accept.
  public var signer: Data?
  /// A provider's own chat template to expect, as Jinja source.
  public var chatTemplate: String?
  /// A numerics profile to accept beside "ggml-cpu".
  public var allowProfile: String?
  /// The coarsest KV cache to accept beyond "f16": "bf16", "q8_0" or "q4_0".
  public var allowKVType: String?
  /// The least time, in seconds, for which a receipt must stay open.
  public var minWindow: UInt32?
  /// The smallest context that may end a reply early.
  public var minContext: UInt32?

  public init() {}

  func lend<T>(_ body: (UnsafePointer<cl_policy>) throws -> T) throws -> T {
    guard signer == nil || signer?.count == 32 else {
      throw CommitLLMError(kind: .argument, description: "a signer has 32 bytes")
    }
    return try (signer ?? Data()).lend { signerBytes, count in
      try withStrings { text in
        var policy = cl_policy(
          size: MemoryLayout<cl_policy>.stride, signer: count == 0 ? nil : signerBytes,
          chat_template: text(chatTemplate), allow_profile: text(allowProfile),
          min_window_seconds: minWindow ?? 0, min_context: minContext ?? 0,
          allow_kv_type: text(allowKVType))
        return try body(&policy)
      }
    }
  }
}

/// A request and its whole response, as the client saw them.
public struct Exchange: Sendable {
  public var route: Route
  public var request: Data
  public var response: Data
  public var receivedAt: Date

  public init(route: Route, request: Data, response: Data, receivedAt: Date = Date()) {
    (self.route, self.request, self.response, self.receivedAt) = (route, request, response, receivedAt)
  }

  func lend<T>(_ body: (UnsafePointer<cl_exchange>) throws -> T) rethrows -> T {
    try request.lend { request, requestSize in
      try response.lend { response, responseSize in
        var exchange = cl_exchange(
          size: MemoryLayout<cl_exchange>.stride, route: route.rawValue, request: request,
          request_size: requestSize, response: response, response_size: responseSize,
          received_at: UInt64(max(0, receivedAt.timeIntervalSince1970)))
        return try body(&exchange)
      }
    }
  }
}
