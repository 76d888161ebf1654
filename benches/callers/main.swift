// Takes the step that each line of input names on the vector in a folder, and prints its seconds.
import CommitLLM
import Foundation

let read = { try Data(contentsOf: URL(fileURLWithPath: CommandLine.arguments[1] + "/" + $0)) }
let time = try Date(
  timeIntervalSince1970: Double(String(decoding: read("received_at"), as: UTF8.self)) ?? 0)
let (key, body) = try (read("key"), read("body"))
let (verifier, challenge, opening) = try (Verifier(key: key), read("challenge"), read("opening"))
let exchange = try Exchange(
  route: .chat, request: read("request"), response: read("response"), receivedAt: time)
while let step = readLine() {
  let start = ContinuousClock.now
  switch step {
  case "load": _ = try Verifier(key: key)
  case "prepare": _ = try verifier.prepare(body)
  case "check":
    let verdict = try verifier.check(exchange)
    precondition(verdict.outcome == .unaudited)
  default:
    let verdict = try verifier.verify(exchange, challenge: challenge, opening: opening)
    precondition(verdict.outcome == .verified)
  }
  FileHandle.standardOutput.write(Data("\(start.duration(to: .now) / .seconds(1))\n".utf8))
}
