import Foundation

#if canImport(FoundationNetworking)
  import FoundationNetworking
#endif

/// A session whose answers come in pieces, and which follows no redirect.
final class Network: Sendable {
  enum Piece: Sendable {
    case head(Int, [String: String])
    case data(Data)
  }

  typealias Pieces = AsyncThrowingStream<Piece, any Error>

  private final class Delegate: NSObject, URLSessionDataDelegate, @unchecked Sendable {
    private let lock = NSLock()
    private var readers: [Int: Pieces.Continuation] = [:]

    subscript(task: URLSessionTask) -> Pieces.Continuation? {
      get { lock.withLock { readers[task.taskIdentifier] } }
      set { lock.withLock { readers[task.taskIdentifier] = newValue } }
    }

    func urlSession(
      _: URLSession, dataTask: URLSessionDataTask, didReceive response: URLResponse,
      completionHandler: @escaping @Sendable (URLSession.ResponseDisposition) -> Void
    ) {
      if let response = response as? HTTPURLResponse {
        let headers = response.allHeaderFields.map { ("\($0.key.base)".lowercased(), "\($0.value)") }
        self[dataTask]?.yield(.head(response.statusCode, Dictionary(headers) { first, _ in first }))
      }
      completionHandler(.allow)
    }

    func urlSession(_: URLSession, dataTask: URLSessionDataTask, didReceive data: Data) {
      self[dataTask]?.yield(.data(data))
    }

    func urlSession(_: URLSession, task: URLSessionTask, didCompleteWithError error: (any Error)?) {
      self[task]?.finish(throwing: error)
      self[task] = nil
    }

    func urlSession(
      _: URLSession, task _: URLSessionTask, willPerformHTTPRedirection _: HTTPURLResponse,
      newRequest _: URLRequest, completionHandler: @escaping @Sendable (URLRequest?) -> Void
    ) {
      completionHandler(nil)
    }
  }

  private let delegate = Delegate()
  private let session: URLSession

  init(configuration: URLSessionConfiguration) {
    session = URLSession(configuration: configuration, delegate: delegate, delegateQueue: nil)
  }

  deinit { session.finishTasksAndInvalidate() }

  /// The request ends when nobody reads its answer any more, or after `limit` seconds.
  func send(_ request: URLRequest, limit: TimeInterval? = nil) -> Pieces {
    Pieces { continuation in
      let task = session.dataTask(with: request)
      let timer = limit.map { limit in
        Task {
          try await Task.sleep(for: .seconds(limit))
          continuation.finish(throwing: URLError(.timedOut))
        }
      }
      delegate[task] = continuation
      continuation.onTermination = { _ in
        timer?.cancel()
        if task.state == .running { task.cancel() }
      }
      task.resume()
    }
  }
}
