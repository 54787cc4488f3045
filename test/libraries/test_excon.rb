# frozen_string_literal: true

require "excon"
require_relative "https_helper"

# Excon keeps a socket for each Thread.current.
class TestExcon < HTTPSTest
  compare "one persistent client gives each caller its own responses" do
    excon = client
    connections = assert_own_responses(20) { |path| excon.get(path:).body }
    assert_equal [[1] * 20, 20], [connections.map(&:size), connections.uniq.size]
  end

  compare "a timeout resets only its own connection" do
    excon = client
    before = excon.get(path: "/same").body
    strand { assert_raises(Excon::Error::Timeout) { excon.get(path: "/silent", read_timeout: SHORT) } }.join
    assert_equal before, excon.get(path: "/same").body
  end

  private

  def client
    start_server
    Excon.new(origin, persistent: true, ssl_ca_file: pem_file, disable_proxy: true)
  end
end
