import CCommitLLM
import CommitLLM
import Foundation

/// What the hooks want of one weight tensor. The fields are those of `cl_matmul`.
public struct Matmul: Sendable {
  public let layer: UInt32
  public let matrix: UInt32
  public let first: UInt32
  public let input: UInt32
  public let wantsResidual: Bool
}

/// What one row of a batch is.
public struct Row: Sendable {
  public var sequence: Int32
  public var position: UInt32
  public var token: UInt32

  public init(sequence: Int32, position: UInt32, token: UInt32) {
    (self.sequence, self.position, self.token) = (sequence, position, token)
  }

  var native: cl_row { cl_row(sequence: sequence, position: position, token: token) }
}

/// The hooks of one forward pass. They throw once it has ended.
public final class Batch {
  private var pointer: OpaquePointer?

  init(_ pointer: OpaquePointer) { self.pointer = pointer }

  func end(computed: Bool) {
    cl_batch_end(pointer, computed)
    pointer = nil
  }

  /// Records a matmul's input, as the kernel's own quantiser makes it.
  public func record(_ matmul: Matmul, rows: [Row], input: Data) throws {
    try check(
      input.lend { cl_trace_matmul(pointer, matmul.layer, matmul.matrix, rows.map(\.native), rows.count, $0, $1) })
  }

  /// Records a layer's new K and V, as the f16 bits that the cache holds.
  public func record(layer: UInt32, rows: [Row], keys: [UInt16], values: [UInt16]) throws {
    let count = keys.count == values.count ? keys.count : 0
    try check(cl_trace_attention(pointer, layer, rows.map(\.native), rows.count, keys, values, count))
  }

  /// Records the residual that enters a layer, or the final norm.
  public func record(layer: UInt32, rows: [Row], residual: [Float]) throws {
    try check(cl_trace_residual(pointer, layer, rows.map(\.native), rows.count, residual, residual.count))
  }
}
