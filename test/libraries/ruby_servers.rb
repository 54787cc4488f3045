# frozen_string_literal: true

require "net/http"
require "rbconfig"
require_relative "servers"

# A gem's program, on the Ruby under test.
class RubyServer < Server
  def output = File.read(log)
  def signal(name) = Process.kill(name, @pid)
  def native_threads = Dir.children("/proc/#{@pid}/task").size

  # Waits until it has ended by itself.
  def status = Process.wait2(@pid).last.tap { @pid = nil }

  private

  def user = {}
  def kill_signal = :KILL
  def program(gem, name) = [RbConfig.ruby, "-e", "load Gem.activate_bin_path(#{gem.dump}, #{name.dump})", "--"]
end

class RackServer < RubyServer
  def connect(&) = Net::HTTP.start(HOST, @port, nil, max_retries: 0, &)
  def socket = TCPSocket.new(HOST, @port)

  private

  def serve(rackup) = write("config.ru", "run Rack::Builder.parse_file(#{rackup.dump})\n")

  def ready?
    connect { |http| http.get("/state") }
  rescue SystemCallError, EOFError
    false
  end
end
