# frozen_string_literal: true

target :sample do
  signature "sig"
  check "sample"
  library "cgi-escape", "etc", "net-http", "optparse", "socket", "timeout", "uri"
  configure_code_diagnostics(Steep::Diagnostic::Ruby.strict)
end
