# frozen_string_literal: true

require "typhoeus"
require_relative "https_helper"
require_relative "native_helper"

# Typhoeus calls libcurl through ffi's blocking functions, which call back for each part of a response.
class TestTyphoeus < NativeTest
  include HTTPSHelper

  # Ethon's first use after a fork is not thread-safe.
  def setup = Ethon::Curl.init

  compare "each caller gets its own responses" do
    start_server
    paths = Array.new(4) { |index| Array.new(5) { |turn| "/#{index}/#{turn}" } }
    assert_equal paths, strands(4) { |index| paths[index].map { |path| request(path).run.body.split.last } }.map(&:value)
  end

  compare "requests overlap", OVERLAPPING do
    start_server
    assert_own_responses(4) { |path| request(path).run.body }
  end

  compare "a Hydra's requests overlap" do
    start_server
    paths = Array.new(4) { |index| "/meet/#{index}/4" }
    requests = paths.map { |path| request(path) }
    strand { Typhoeus::Hydra.new.tap { |hydra| requests.each { |request| hydra.queue(request) } }.run }.join
    assert_equal(paths, requests.map { |request| request.response.body.split.last })
  end

  compare "callbacks wait, and each error reaches its own caller" do
    start_server
    everyone = meeting(4)
    results = strands(4) do |index|
      path = nil
      streamed = request("/#{index}")
      streamed.on_body do |part|
        everyone.call
        path = part.split.last
        raise "from #{path}" if index.odd?
      end
      streamed.run && path
    rescue RuntimeError => error
      error.message
    end
    assert_equal ["/0", "from /1", "/2", "from /3"], results.map(&:value)
  end

  compare "its own timeout ends a request" do
    start_server
    silent = strand { request("/silent", timeout: SHORT).run.return_code }
    other = strand { request("/other").run.return_code }
    assert_equal %i[operation_timedout ok], [silent.value, other.value]
  end

  private

  def request(path, **) = Typhoeus::Request.new(origin + path, cainfo: pem_file, noproxy: "*", **)
end
