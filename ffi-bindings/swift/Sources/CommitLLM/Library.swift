import CCommitLLM
import Foundation

/// Why a call could not be carried out. A provider that is caught gives a ``Verdict``.
public struct CommitLLMError: Error, Equatable, CustomStringConvertible {
  public enum Kind: UInt32, Sendable {
    case argument = 1
    case invalid, unsupported, busy, notFound, failed
  }

  public let kind: Kind
  public let description: String
}

/// Calls the library, which keeps the message of an error on the calling thread.
package func check(_ status: cl_status) throws {
  if status != CL_OK {
    let kind = CommitLLMError.Kind(rawValue: numericCast(status.rawValue)) ?? .failed
    throw CommitLLMError(kind: kind, description: String(cString: cl_last_error()))
  }
}

/// Owns something of the library's. The types that hold one say which calls may overlap.
package final class Handle: @unchecked Sendable {
  package let pointer: OpaquePointer
  private let free: (OpaquePointer?) -> Void

  /// Gives nothing if the library gave null.
  package init?(
    free: @escaping (OpaquePointer?) -> Void, make: (inout OpaquePointer?) throws -> cl_status
  ) throws {
    var made: OpaquePointer?
    try check(make(&made))
    guard let made else { return nil }
    (pointer, self.free) = (made, free)
  }

  deinit { free(pointer) }

  package func use<T>(_ body: (OpaquePointer) throws -> T) rethrows -> T {
    try withExtendedLifetime(self) { try body(pointer) }
  }
}

extension Data {
  package init(copying bytes: cl_bytes) {
    self.init(UnsafeBufferPointer(start: bytes.data, count: bytes.size))
  }

  /// The bytes that a call of the library gives.
  package init(from call: (inout cl_bytes) throws -> cl_status) throws {
    var bytes = cl_bytes()
    defer { cl_bytes_free(&bytes) }
    try check(call(&bytes))
    self.init(copying: bytes)
  }

  package func lend<T>(_ body: (UnsafePointer<UInt8>?, Int) throws -> T) rethrows -> T {
    try withUnsafeBytes { try body($0.bindMemory(to: UInt8.self).baseAddress, $0.count) }
  }
}

/// Strings for the fields of a C struct, which last as long as the call.
package func withStrings<T>(_ body: ((String?) -> UnsafePointer<CChar>?) throws -> T) rethrows -> T {
  var copies: [UnsafeMutablePointer<CChar>?] = []
  defer { for copy in copies { free(copy) } }
  return try body { text in
    copies.append(text.flatMap { strdup($0) })
    return UnsafePointer(copies[copies.count - 1])
  }
}
