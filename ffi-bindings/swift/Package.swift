// swift-tools-version: 6.0
import Foundation
import PackageDescription

// xcframework.sh puts the library here. Otherwise pkg-config finds it.
let framework = "CCommitLLM.xcframework"
let library: Target =
  FileManager.default.fileExists(atPath: "\(Context.packageDirectory)/\(framework)")
  ? .binaryTarget(name: "CCommitLLM", path: framework)
  : .systemLibrary(name: "CCommitLLM", pkgConfig: "commitllm-static")

let package = Package(
  name: "CommitLLM",
  platforms: [.macOS(.v13), .iOS(.v16)],
  products: [
    .library(name: "CommitLLM", targets: ["CommitLLM"]),
    .library(name: "CommitLLMProvider", targets: ["CommitLLMProvider"]),
  ],
  targets: [
    library,
    .target(name: "CommitLLM", dependencies: ["CCommitLLM"]),
    .target(name: "CommitLLMProvider", dependencies: ["CommitLLM"]),
    .executableTarget(name: "Example", dependencies: ["CommitLLM"]),
    .testTarget(name: "CommitLLMTests", dependencies: ["CommitLLM", "CommitLLMProvider"]),
  ]
)
