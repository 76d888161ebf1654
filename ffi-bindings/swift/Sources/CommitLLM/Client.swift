import CCommitLLM
import Foundation

#if canImport(FoundationNetworking)
  import FoundationNetworking
#endif

/// The record of a call.
public struct Report: Decodable, Sendable {
  public enum Result: String, Decodable, Sendable {
    case verified, unaudited, rejected, unsupported
    /// The provider broke off its reply.
    case aborted
    /// The provider was caught earlier.
    case refused
    case failed
  }

  public let result: Result
  public let message: String
  public let verdict: Verdict?
  /// The file in which a rejection is saved.
  public let bundle: String?
}

/// A response whose receipt holds.
public struct Reply: Sendable {
  public let headers: [String: String]
  /// The OpenAI-style body, or what was left of a stream.
  public let body: Data
  public let report: Report
}

/// A call that delivered nothing. Discard whatever was streamed of it.
public struct CallError: Error, CustomStringConvertible {
  public let status: Int
  public let headers: [String: String]
  /// The error as the proxy would send it, or as the provider did.
  public let body: Data
  public let report: Report

  public var description: String { report.message }
}

/// Gives an app what `commitllm proxy` gives, for any number of providers.
public struct Client: Sendable {
  public struct Settings: Sendable {
    /// Holds providers' signing keys and standing, and the bundles of rejections.
    public var directory = FileManager.default.urls(for: .applicationSupportDirectory, in: .userDomainMask)[0]
      .appendingPathComponent("commitllm")
    /// The share of responses to audit.
    public var auditRate = 0.05
    public var level = Level.routine
    /// Whether streamed text waits for the verdict too.
    public var hold = false
    /// The largest opening to fetch. A response whose routine audit would be larger is unsupported.
    public var byteBudget = UInt64.max

    public init() {}
  }

  /// A part of a streamed response.
  public enum Event: Sendable {
    /// Server-sent events with text, which is provisional.
    case provisional(Data)
    /// The verdict, with the events that waited for it.
    case end(Reply)
  }

  private let handle: Handle
  private let network: Network

  /// Takes a verifier for each `model` that requests name. That under "" serves all others.
  public init(
    verifiers: [String: Verifier], settings: Settings = Settings(),
    session: URLSessionConfiguration = .ephemeral
  ) throws {
    network = Network(configuration: session)
    handle = try Handle(free: cl_client_free) { made in
      withStrings { text in
        let models = verifiers.map { cl_client_model(name: text($0.key), verifier: $0.value.handle.pointer) }
        var config = cl_client_config(
          size: MemoryLayout<cl_client_config>.stride, directory: text(settings.directory.path),
          audit_rate: settings.auditRate == 0 ? -1 : settings.auditRate,
          byte_budget: max(1, settings.byteBudget), level: settings.level.rawValue, hold: settings.hold)
        return withExtendedLifetime(verifiers) { cl_client_new(&config, models, models.count, &made) }
      }
    }!
  }

  /// Forgets a provider's refusal and its signing key.
  public func clear(_ provider: URL) throws {
    try check(handle.use { cl_client_clear($0, provider.absoluteString) })
  }

  /// POSTs a body to `/v1/chat/completions` or `/v1/completions`. Throws a ``CallError`` unless its
  /// response is verified or unaudited.
  public func send(_ body: Data, to url: URL, headers: [String: String] = [:]) async throws -> Reply {
    var streamed = Data()
    for try await event in stream(body, to: url, headers: headers) {
      switch event {
      case .provisional(let data): streamed += data
      case .end(let reply): return Reply(headers: reply.headers, body: streamed + reply.body, report: reply.report)
      }
    }
    throw CancellationError()
  }

  /// The same for a body that asks for a stream. Cancelling accuses nobody.
  public func stream(_ body: Data, to url: URL, headers: [String: String] = [:])
    -> AsyncThrowingStream<Event, any Error>
  {
    AsyncThrowingStream { events in
      let task = Task {
        do {
          let call = Call(network: network, url: url, headers: headers)
          events.yield(.end(try await call.run(client: handle, body: body) { events.yield(.provisional($0)) }))
          events.finish()
        } catch {
          events.finish(throwing: error)
        }
      }
      events.onTermination = { _ in task.cancel() }
    }
  }
}
