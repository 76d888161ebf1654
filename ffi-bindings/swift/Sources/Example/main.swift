// Asks a server and audits its answer: swift run Example KEY URL
import CommitLLM
import Foundation

let key = try Data(contentsOf: URL(fileURLWithPath: CommandLine.arguments[1]))
var settings = Client.Settings()
settings.auditRate = 1
settings.byteBudget = 50_000_000
let client = try Client(verifiers: ["": Verifier(key: key)], settings: settings)

let url = URL(string: CommandLine.arguments[2] + "/v1/chat/completions")!
let body = #"{"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 20}"#
do {
  let reply = try await client.send(Data(body.utf8), to: url)
  print(reply.report.result, reply.report.verdict?.text ?? "", separator: "\n")
} catch let error as CallError {
  print(error)
  exit(1)
}
