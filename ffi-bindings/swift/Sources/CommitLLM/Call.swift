import CCommitLLM
import Foundation

#if canImport(FoundationNetworking)
  import FoundationNetworking
#endif

private struct Action: Sendable {
  let isAudit: Bool
  let status: Int
  let url: URL?
  let body: Data
  let headers: Data
  let release: Data
  let report: Data
  let delay: Duration
  let timeout: TimeInterval
  let openingSize: UInt64

  init(_ call: (inout cl_action) throws -> cl_status) throws {
    var next = cl_action()
    defer { cl_action_free(&next) }
    try check(call(&next))
    (isAudit, status) = (next.kind == CL_AUDIT, Int(next.status))
    url = next.url.size == 0 ? nil : URL(string: String(decoding: Data(copying: next.url), as: UTF8.self))
    (body, headers) = (Data(copying: next.body), Data(copying: next.headers))
    (release, report) = (Data(copying: next.release), Data(copying: next.report))
    (delay, timeout) = (.milliseconds(next.delay_ms), Double(next.timeout_ms) / 1000)
    openingSize = next.opening_size
  }
}

private struct Missing: Error, LocalizedError {
  let errorDescription: String?
}

/// Carries out one call: the library decides, and this sends and receives.
struct Call: Sendable {
  let network: Network
  let url: URL
  let headers: [String: String]

  private func post(_ body: Data, to url: URL?, limit: TimeInterval? = nil) -> Network.Pieces {
    // A reply that is not streamed is silent until it is whole.
    var request = URLRequest(url: url ?? self.url, timeoutInterval: limit ?? 3600)
    (request.httpMethod, request.httpBody, request.allHTTPHeaderFields) = ("POST", body, headers)
    request.setValue("application/json", forHTTPHeaderField: "Content-Type")
    return network.send(request, limit: limit)
  }

  private func relay(_ call: Handle, body: Data, retryAfter: inout String?, passOn: (Data) -> Void)
    async throws -> Action
  {
    var failure: String?
    do {
      var (isStream, wantsMore) = (false, true)
      for try await piece in post(body, to: url) {
        switch piece {
        case .head(let status, let headers):
          retryAfter = headers["retry-after"]
          try check(call.use { cl_call_head($0, UInt32(status), &isStream) })
        case .data(let data):
          let passed = try Data { passed in
            call.use { call in data.lend { cl_call_feed(call, $0, $1, &passed, &wantsMore) } }
          }
          if !passed.isEmpty { passOn(passed) }
        }
        if !wantsMore { break }
      }
    } catch {
      failure = error.localizedDescription
    }
    try Task.checkCancellation()
    return try Action { next in call.use { cl_call_end($0, failure, &next) } }
  }

  private func fetch(_ attempt: Action) async throws -> Data {
    try await Task.sleep(for: attempt.delay)
    var opening = Data()
    for try await piece in post(attempt.body, to: attempt.url, limit: attempt.timeout) {
      switch piece {
      case .head(200, _): break
      case .head(let status, _): throw Missing(errorDescription: "the server answered HTTP \(status)")
      case .data(let data): opening += data
      }
      if opening.count > attempt.openingSize { break }
    }
    return opening
  }

  private func audit(_ call: Handle, _ attempt: Action) async throws -> Action {
    let opening: Data
    do {
      opening = try await fetch(attempt)
    } catch {
      return try Action { next in call.use { cl_call_opening($0, nil, nil, error.localizedDescription, &next) } }
    }
    let read: cl_reader = { source, buffer, size in
      let rest = source!.assumingMemoryBound(to: UnsafeRawBufferPointer.self)
      let count = rest.pointee.copyBytes(to: .init(start: buffer, count: size), count: min(size, rest.pointee.count))
      rest.pointee = UnsafeRawBufferPointer(rebasing: rest.pointee.dropFirst(count))
      return count
    }
    return try opening.withUnsafeBytes { (whole: UnsafeRawBufferPointer) in
      var rest = whole
      return try Action { next in
        withUnsafeMutablePointer(to: &rest) { rest in call.use { cl_call_opening($0, read, rest, nil, &next) } }
      }
    }
  }

  func run(client: Handle, body: Data, passOn: (Data) -> Void) async throws -> Reply {
    var next = try Action { _ in CL_OK }
    var retryAfter: String?
    let call = try Handle(free: cl_call_free) { begun in
      next = try Action { next in
        client.use { client in body.lend { cl_call_new(client, "POST", url.absoluteString, $0, $1, &begun, &next) } }
      }
      return CL_OK
    }
    if let call {
      let ended = try await relay(call, body: next.body, retryAfter: &retryAfter, passOn: passOn)
      // A task of its own, so that an audit goes on when the app has left.
      next = try await Task {
        var next = ended
        while next.isAudit { next = try await audit(call, next) }
        return next
      }.value
    }
    if let target = next.url {
      let answer = post(next.release, to: target, limit: 10)
      Task { for try await _ in answer {} }
    }
    let report = try JSONDecoder().decode(Report.self, from: next.report)
    var headers = try JSONDecoder().decode([String: String].self, from: next.headers)
    headers["retry-after"] = retryAfter
    guard next.status == 200 else {
      throw CallError(status: next.status, headers: headers, body: next.body, report: report)
    }
    return Reply(headers: headers, body: next.body, report: report)
  }
}
