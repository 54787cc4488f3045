# frozen_string_literal: true

target :source do
  signature "sig"
  check "sample", "benchmark/run.rb", "benchmark/harness", "tool"
  library "cgi-escape", "etc", "fileutils", "net-http", "open3", "optparse", "socket", "timeout", "tmpdir", "uri"
  configure_code_diagnostics(Steep::Diagnostic::Ruby.strict)
end
