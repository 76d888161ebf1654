import CCommitLLM
import CommitLLM
import Foundation

/// An engine's side: it records traces, commits to them and opens them. A verify-only library lacks it.
public struct Provider: Sendable {
  private let handle: Handle

  /// Reads the model and takes the directory. Zero means the default of `cl_provider_config`.
  public init(
    model: URL, directory: URL, profile: String? = nil, ringBytes: UInt64 = 0, windowSeconds: UInt32 = 0,
    context: UInt32 = 0
  ) throws {
    handle = try Handle(free: cl_provider_free) { made in
      withStrings { text in
        var config = cl_provider_config()
        config.size = MemoryLayout<cl_provider_config>.stride
        (config.model_path, config.directory, config.profile) = (text(model.path), text(directory.path), text(profile))
        (config.ring_bytes, config.window_seconds, config.context) = (ringBytes, windowSeconds, context)
        return cl_provider_new(&config, &made)
      }
    }!
  }

  /// What the hooks want of a weight tensor, by its name in the model file.
  public func matmul(named tensor: String) throws -> Matmul {
    var found = cl_matmul()
    try check(handle.use { cl_find_matmul($0, tensor, &found) })
    return Matmul(
      layer: found.layer, matrix: found.matrix, first: found.first, input: found.input,
      wantsResidual: found.wants_residual)
  }

  /// Parses a body and gives its first choice, unless it asks for no receipt.
  public func accept(_ body: Data, route: Route = .chat) throws -> Request? {
    try Handle(free: cl_request_free) { made in
      handle.use { provider in body.lend { cl_request_new(provider, route.rawValue, $0, $1, &made) } }
    }.map(Request.init)
  }

  /// Runs a forward pass, whose hooks are there unless no row is traced. If it throws, its traces break.
  public func pass<T>(rows: [Row], _ body: (Batch?) throws -> T) throws -> T {
    var (batch, computed): (OpaquePointer?, Bool) = (nil, false)
    try check(handle.use { cl_batch_begin($0, rows.map(\.native), rows.count, &batch) })
    let hooks = batch.map(Batch.init)
    defer { hooks?.end(computed: computed) }
    let result = try body(hooks)
    computed = true
    return result
  }

  /// Answers the body of an audit request, piece by piece.
  public func open(_ challenge: Data, send: (Data) throws -> Void) throws {
    let opening = try Handle(free: cl_opening_free) { made in
      handle.use { provider in challenge.lend { cl_open(provider, $0, $1, &made) } }
    }!
    while case let piece = try Data(from: { piece in opening.use { cl_opening_next($0, &piece) } }), !piece.isEmpty {
      try send(piece)
    }
  }
}

/// One choice of a request that gets a receipt. Its sequence is traced for as long as it lives.
public final class Request {
  /// What came of one set of logits.
  public struct Step: Sendable {
    public let token: UInt32
    /// Whether ``Request/commit()`` is next.
    public let isDone: Bool
    /// To be sent to the client now.
    public let chunk: Data
  }

  private let handle: Handle
  /// The tokens to evaluate.
  public let prompt: [UInt32]
  public let choices: Int
  public let isStreamed: Bool

  fileprivate init(_ handle: Handle) throws {
    var info = cl_request_info()
    try check(cl_request_describe(handle.pointer, &info))
    prompt = Array(UnsafeBufferPointer(start: info.prompt, count: info.prompt_length))
    (self.handle, choices, isStreamed) = (handle, Int(info.choices), info.stream)
  }

  /// Another choice of the same request. The receipt needs each of them, once.
  public func choice(_ index: UInt32) throws -> Request {
    try Request(Handle(free: cl_request_free) { made in handle.use { cl_request_choice($0, index, &made) } }!)
  }

  /// Begins to trace a sequence. Returns how many cached positions of an earlier trace the engine keeps.
  @discardableResult
  public func start(sequence: Int32, cachedTrace: UInt64 = 0, cachedPositions: UInt32 = 0) throws -> UInt32 {
    var reused: UInt32 = 0
    try check(handle.use { cl_request_start($0, sequence, cachedTrace, cachedPositions, &reused) })
    return reused
  }

  /// Draws the next token, in place of the engine's own sampler.
  public func sample(logits: [Float]) throws -> Step {
    var step = cl_step()
    defer { cl_bytes_free(&step.chunk) }
    try check(handle.use { cl_sample($0, logits, logits.count, &step) })
    return Step(token: step.token, isDone: step.done, chunk: Data(copying: step.chunk))
  }

  /// Seals the trace, and gives its id and the rest of the response, with the signed receipt.
  public func commit() throws -> (trace: UInt64, rest: Data) {
    var trace: UInt64 = 0
    let rest = try Data { rest in handle.use { cl_commit($0, nil, &trace, &rest) } }
    return (trace, rest)
  }
}
