# frozen_string_literal: true

require "etc"
require "fileutils"
require "securerandom"
require "socket"
require "tmpdir"
require_relative "helper"

# A server on loopback, in a temporary folder, that starts on first use and ends with the test run.
class Server
  HOST = "127.0.0.1"

  def self.instance
    @instance ||= new.tap do |server|
      Minitest.after_run { server.remove }
      server.prepare
    end
    @instance.start
  end

  def initialize
    @directory = Dir.mktmpdir("test-libraries")
    @port = TCPServer.open(HOST, 0) { |socket| socket.local_address.ip_port }
    @password = SecureRandom.hex
    # PostgreSQL refuses to run as root.
    @user = Process.euid.zero? ? Etc.getpwnam("nobody").to_h.slice(:uid, :gid) : {}
    File.chown(@user[:uid], @user[:gid], @directory)
  end

  def start
    @pid ||= launch(*command)
    until ready?
      if Process.wait(@pid, Process::WNOHANG)
        @pid = nil
        raise "#{self.class} did not start:\n#{File.read(log)}"
      end
      sleep 0.02
    end
    self
  end

  def kill
    return unless @pid

    Process.kill(kill_signal, @pid)
    Process.wait(@pid)
    @pid = nil
  end

  def remove
    kill
    FileUtils.remove_entry(@directory)
  end

  private

  def log = File.join(@directory, "log")

  def launch(*command) = spawn({ "LC_ALL" => "C" }, *command, chdir: @directory, in: File::NULL, %i[out err] => [log, "a"], **@user)

  def write(name, text)
    File.write(File.join(@directory, name), text)
    File.chown(@user[:uid], @user[:gid], File.join(@directory, name))
  end
end

class PostgresServer < Server
  def options = { host: HOST, port: @port, user: "test", password: @password, dbname: "postgres" }

  def prepare
    write("password", @password)
    _, status = Process.wait2(launch(program("initdb"), *%w[--pgdata=data --username=test --pwfile=password --auth=scram-sha-256 --no-sync]))
    raise "initdb failed:\n#{File.read(log)}" unless status.success?
  end

  private

  def command = [program("postgres"), "-D", "data", "-h", HOST, "-p", @port.to_s, "-c", "unix_socket_directories=", "-c", "fsync=off"]

  # As abrupt as KILL, with crash recovery at the next start, but it leaves no backend behind.
  def kill_signal = :QUIT

  def ready?
    PG.connect(options).close
    true
  rescue PG::ConnectionBad
    false
  end

  # Debian keeps these off the PATH.
  def program(name) = Dir["/usr/lib/postgresql/*/bin/#{name}"].max_by { |path| path[/\d+/].to_i } || name
end

class RedisServer < Server
  def options = { host: HOST, port: @port, password: @password }

  def prepare = write("redis.conf", %(bind #{HOST}\nport #{@port}\nrequirepass #{@password}\nsave ""\n))

  private

  def command = %w[redis-server ./redis.conf]

  def kill_signal = :KILL

  def ready?
    client = RedisClient.new(**options)
    client.call("PING") == "PONG"
  rescue RedisClient::ConnectionError
    false
  ensure
    client&.close
  end
end

class PostgresTest < LibraryTest
  def setup = @server = PostgresServer.instance

  private

  attr_reader :server

  def connect = release(PG.connect(server.options))

  # Returns a connection that holds a new lock, for which queries made of #blocked wait.
  def lock
    @key = SecureRandom.random_number(2**31)
    connect.tap { |holder| holder.exec("SELECT pg_advisory_lock(#{@key})") }
  end

  def unlock(holder) = holder.exec("SELECT pg_advisory_unlock(#{@key})")
  def blocked(value) = "SELECT #{Integer(value)} AS value FROM pg_advisory_xact_lock_shared(#{@key})"

  def wait_for_blocked(holder, count)
    wait_until { holder.exec("SELECT FROM pg_locks WHERE objid = #{@key} AND NOT granted").ntuples == count }
  end
end
