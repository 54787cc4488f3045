# frozen_string_literal: true

require "openssl"
require "rbconfig"
require "tempfile"
require_relative "helper"

# For tests of HTTP clients, against tls_server.rb.
module HTTPSHelper
  private

  def start_server(port = 0)
    @server = release(IO.popen([RbConfig.ruby, File.join(__dir__, "tls_server.rb"), port.to_s, pem_file], "r+"))
    @port = Integer(@server.gets)
  end

  def origin = "https://127.0.0.1:#{@port}"

  # Each of `count` strands gets three paths through the block, and all are in the middle of the second at once.
  # Returns the connections that each used.
  def assert_own_responses(count)
    paths = Array.new(count) { |index| ["/first/#{index}", "/meet/#{index}/#{count}", "/last/#{index}"] }
    ports, echoes = strands(count) { |index| paths[index].map { |path| yield(path).split }.transpose }.map(&:value).transpose
    assert_equal paths, echoes
    ports.map(&:uniq)
  end

  def pem_file
    @pem_file ||= release(Tempfile.new, :close!).then do |file|
      key = OpenSSL::PKey::EC.generate("prime256v1")
      File.write(file.path, certificate(key).to_pem + key.to_pem)
      file.path
    end
  end

  def certificate(key)
    OpenSSL::X509::Certificate.new.tap do |certificate|
      certificate.version = 2
      certificate.subject = certificate.issuer = OpenSSL::X509::Name.parse("/CN=test")
      certificate.public_key = key
      certificate.not_before = Time.now - 60
      certificate.not_after = Time.now + 3600
      certificate.add_extension(OpenSSL::X509::ExtensionFactory.new.create_extension("subjectAltName", "IP:127.0.0.1"))
      certificate.sign(key, "SHA256")
    end
  end
end

class HTTPSTest < LibraryTest
  include HTTPSHelper
end
