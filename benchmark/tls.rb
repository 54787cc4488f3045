# frozen_string_literal: true

require "openssl"

module TLS
  # With a throwaway certificate, which no client of the benchmark verifies.
  def self.server_context
    key = OpenSSL::PKey::EC.generate("prime256v1")
    certificate = OpenSSL::X509::Certificate.new.tap { |it| it.public_key = key }
    certificate.not_before = certificate.not_after = Time.now
    OpenSSL::SSL::SSLContext.new.tap { |context| context.add_certificate(certificate.sign(key, "SHA256"), key) }
  end
end
