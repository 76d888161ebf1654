// Verifies the vector in a folder once for each line of input, and prints the seconds that it took.
import CommitLLM
import Foundation

let read = { try Data(contentsOf: URL(fileURLWithPath: CommandLine.arguments[1] + "/" + $0)) }
let time = try Date(
  timeIntervalSince1970: Double(String(decoding: read("received_at"), as: UTF8.self)) ?? 0)
let (verifier, challenge, opening) = try (
  Verifier(key: read("key")), read("challenge"), read("opening")
)
let exchange = try Exchange(
  route: .chat, request: read("request"), response: read("response"), receivedAt: time)
while readLine() != nil {
  let start = ContinuousClock.now
  let verdict = try verifier.verify(exchange, challenge: challenge, opening: opening)
  FileHandle.standardOutput.write(
    Data("\(verdict.outcome) \(start.duration(to: .now) / .seconds(1))\n".utf8))
}
